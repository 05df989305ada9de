"""What is particular to CPU tensors."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mutsafe_backend.codegen.triton import emit
from mutsafe_backend.ir.expr import Reduce
from mutsafe_backend.ir.index import Lookup

from .kernels import Bench, compile_for, loops
from .scrutiny import in_mode


@pytest.mark.parametrize("mode", [None, "stressed", "simulated"])
def test_a_launch_says_which_checks_failed(mode):
    bench = Bench()
    i, j = loops(5, 7)
    x = torch.ones(5, 7)
    element = bench.load(x, i, j)
    # The lanes beyond the ends load zeros, which would fail the first check.
    checks = bench.check((i, j), element > 0), bench.check((i,), Reduce("add", (j,), element) < 8)
    with in_mode(mode):
        (built,) = emit([[bench.kernel((i,), (j,), *checks)]])
        failed = []
        for x[0, 0], x[4, 6] in [(1, 1), (1, 0), (5, 1), (5, 0), (1, 1)]:
            failed.append(built.launch(x))
    assert failed == [0, 0b01, 0b10, 0b11, 0]


@pytest.mark.parametrize("mode", [None, "simulated"])
@pytest.mark.parametrize("load_at, store_at", [(1, 0), (-1, 0), (0, 1)])
def test_the_suite_notices_an_access_outside_a_tensor(load_at, store_at, mode):
    bench, x, out = Bench(), torch.ones(5), torch.empty(5)
    (i,) = over = loops(5)
    with in_mode(mode), pytest.raises(AssertionError, match="outside its tensors"):
        bench.run(over, (), bench.define(out, over, bench.load(x, i + load_at), address=i + store_at))


def test_the_last_write_to_an_element_wins():
    bench = Bench()
    index, source, out = torch.randint(0, 1000, (40, 192)), torch.rand(40, 192), torch.zeros(1000)
    last = dict(zip(index.flatten().tolist(), source.flatten().tolist()))
    over = loops(40, 192)
    bench.run(over, (), bench.update(out, over, Lookup(bench.load(index, *over), 1000), bench.load(source, *over)))
    assert out.tolist() == [last.get(position, 0) for position in range(1000)]


def test_threads_may_interpret_and_compile_at_once():
    def kernel(bench, x, step):
        over = loops(len(x))
        return bench.kernel(over, (), bench.define(x, over, bench.load(x, *over) + step))

    def interpret(step):
        x = torch.zeros(200_000)
        (built,) = emit([[kernel(Bench(), x, step)]])
        while not compilation.done() or not x[0]:
            built.launch(x, x)
        return x.eq(x[0]).all() and x[0] % step == 0

    with ThreadPoolExecutor(3) as pool:
        # A constant that no earlier run has left in Triton's cache.
        (variant,) = emit([[kernel(Bench("cuda:0"), torch.zeros(8), torch.seed())]])[0].launch.expected()
        compilation = pool.submit(compile_for, "sm_90", variant)
        assert all(pool.map(interpret, (2, 3))) and compilation.result().kernel


def test_without_triton_the_package_imports_and_says_what_is_missing():
    script = """
import sys
sys.modules["triton"] = None
import torch
torch.compile(lambda x: x + 1, backend="mutsafe", options={"target": "triton", "strict": True})(torch.ones(2))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ToolchainError: target='triton' cannot be used: Triton is not installed" in result.stderr
