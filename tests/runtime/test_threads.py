"""Calls from several threads, and the threads that kernels use."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mutsafe_backend.diagnostics.record import recording

from ..support import Compiler, assert_same, mixed, outcome
from .processes import in_fresh_process
from .workload import kernels_in, step

_THREADS = 4


def _in_threads(work):
    start, interval = threading.Barrier(_THREADS), sys.getswitchinterval()

    def run(number):
        start.wait()
        return work(number)

    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(run, range(_THREADS)))
    finally:
        sys.setswitchinterval(interval)


def _assert_same_in_threads(case, fn, compile, target, *, warm_up):
    compiled = compile(fn)
    with recording() as compilations:
        if warm_up:
            case(compiled, 0)
        actual = _in_threads(lambda number: case(compiled, number))
    assert_same([case(fn, number) for number in range(_THREADS)], actual)
    assert compilations and (kernels_in(compilations) or target == "aten")


@pytest.mark.parametrize("warm_up", [True, False])
def test_threads_call_one_function(compile, target, warm_up):
    def case(fn, number):
        calls = [(mixed(64, 300) / (number + n + 1), mixed(300) + number) for n in range(20)]
        return [(fn(*args), args) for args in calls]

    _assert_same_in_threads(case, step, compile, target, warm_up=warm_up)


def test_threads_compile_and_run_backward_passes(compile, target):
    def fn(x, weight):
        return torch.nn.functional.layer_norm(x, [40], weight).tanh()

    compiled = compile(fn)
    inputs = [[(each + n).requires_grad_() for each in (mixed(30, 40), mixed(40))] for n in range(_THREADS)]
    with recording() as compilations:
        results = [compiled(*args) for args in inputs]
        actual = _in_threads(lambda n: torch.autograd.grad(results[n], inputs[n], mixed(30, 40)))
    assert_same([torch.autograd.grad(fn(*args), args, mixed(30, 40)) for args in inputs], actual)
    assert (
        kernels_in(compilation for compilation in compilations if compilation.aot_graph.kind == "backward")
        or target == "aten"
    )


def test_a_bad_index_raises_only_in_its_own_thread(compile, target):
    def case(fn, number):
        return [outcome(lambda: fn(mixed(3, 50), torch.tensor([0, number]))) for _ in range(20)]

    _assert_same_in_threads(case, lambda x, index: x[index] * 2, compile, target, warm_up=True)


def _ticks_by_thread():
    fields = {
        task.name: (task / "stat").read_text().rpartition(")")[2].split() for task in Path("/proc/self/task").iterdir()
    }
    return {name: int(each[11]) + int(each[12]) for name, each in fields.items()}


def _busy_threads(settings):
    """For each setting, how many threads do a fair part of the work."""
    x = torch.rand(1 << 20, dtype=torch.float64)
    compiled = Compiler(target="c", strict=True)(lambda x: x.sin().exp().cos().log1p())
    counts = []
    for threads in settings:
        torch.set_num_threads(threads)
        with recording() as compilations:
            compiled(x)
        assert kernels_in(compilations) or counts
        before, start = _ticks_by_thread(), time.process_time()
        while time.process_time() - start < 0.6:
            compiled(x)
        spent = [ticks - before.get(name, 0) for name, ticks in _ticks_by_thread().items()]
        counts.append(sum(ticks > sum(spent) / 10 for ticks in spent))
    return counts


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs each thread's processor time")
def test_kernels_use_as_many_threads_as_torch_is_told_to(cc):
    assert in_fresh_process(_busy_threads, [1, 3, 2, 1]) == [1, 3, 2, 1]
