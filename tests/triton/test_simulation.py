"""What only the PTX shows. Each fault is put into a kernel or the emitter, and the simulator must notice it."""

import dataclasses

import pytest
import torch

from mutsafe_backend.codegen.printer import Printer
from mutsafe_backend.codegen.triton.kernel import TritonKernel
from mutsafe_backend.ir.arithmetic import mod
from mutsafe_backend.ir.expr import Reduce

from .kernels import Bench, loops
from .scrutiny import in_mode


@pytest.fixture(autouse=True)
def simulated(needs_triton, triton_kernels):
    with in_mode("simulated"):
        yield


def test_a_missing_barrier_is_a_race(monkeypatch):
    def shift_by_the_last_maximum():
        """Each warp loads a row's old maximum, and one stores the new over it."""
        bench, maxima, out = Bench(), torch.ones(2), torch.empty_like(x)
        i, j = loops(*x.shape)
        element = bench.load(x, i, j)
        shift = bench.define(out, (i, j), element - bench.load(maxima, i))
        bench.run((i,), (j,), shift, bench.define(maxima, (i,), Reduce("maximum", (j,), element)))
        return torch.equal(out, x - 1) and torch.equal(maxima, x.amax(1))

    x, add = torch.rand(2, 20_000), Printer.line
    assert shift_by_the_last_maximum()
    monkeypatch.setattr(Printer, "line", lambda body, line: "barrier" in line or add(body, line))
    with pytest.raises(AssertionError, match=r"warps of \w+ race"):
        shift_by_the_last_maximum()


@pytest.mark.parametrize("load_at, store_at", [(0, 1024), (1024, 0), (0, 1)])
def test_a_store_over_what_another_program_loads_is_a_race(load_at, store_at):
    bench, x = Bench(), torch.zeros(5120)
    (i,) = over = loops(4096)
    with pytest.raises(AssertionError, match=r"programs of \w+ race"):
        bench.run(over, (), bench.define(x, over, bench.load(x, i + load_at) + 1, address=i + store_at))


def test_programs_that_store_to_one_place_race():
    bench, x, out = Bench(), torch.rand(4096), torch.zeros(1024)
    (i,) = over = loops(4096)
    with pytest.raises(AssertionError, match=r"programs of \w+ race"):
        bench.run(over, (), bench.define(out, over, bench.load(x, i), address=mod(i, 1024)))


def test_a_false_promise_of_alignment_is_a_fault(monkeypatch):
    def doubled():
        bench, out, over = Bench(), torch.empty(4096), loops(4096)
        bench.run(over, (), bench.define(out, over, bench.load(x, *over) * 2))
        return out

    x, geometry = torch.rand(4097)[1:], TritonKernel.geometry
    assert torch.equal(doubled(), x * 2)
    monkeypatch.setattr(TritonKernel, "geometry", lambda kernel, sizes, _, blocks: geometry(kernel, sizes, (), blocks))
    with pytest.raises(AssertionError, match="16 bytes is misaligned"):
        doubled()


@pytest.mark.parametrize("unknown", [{"name": "brev"}, {"modifiers": frozenset(["relu"])}], ids=["name", "modifier"])
def test_arithmetic_that_is_not_known_is_not_guessed_at(unknown):
    from .ptx.instructions import execute
    from .ptx.parser import Instruction
    from .ptx.warps import Threads

    threads, addition = Threads(None, 1, {}), Instruction(None, "add", frozenset(), ("s32",), ("%r1", "2", "3"))
    execute(addition, threads)
    assert threads.read("%r1").tolist() == [5]
    with pytest.raises(NotImplementedError, match="does not know"):
        execute(dataclasses.replace(addition, **unknown), threads)
