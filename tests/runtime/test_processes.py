"""Forked children, the end of the main thread, and the floating-point mode of threads."""

import multiprocessing
import os
import subprocess
import sys
import threading

import pytest
import torch

from mutsafe_backend.runtime.parallel import parallel_map

from ..support import Compiler, assert_matches_eager, mixed
from .processes import in_fresh_process

_BELOW_EAGERS_GRAIN = 30_000

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")


def _chain(x):
    return (x * 2 + 1).sigmoid()


def _succeeds_in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode == 0


def _fork_after_a_call():
    torch.set_num_threads(2)
    compiled, x = Compiler(target="c", strict=True)(_chain), mixed(_BELOW_EAGERS_GRAIN)
    expected = compiled(x)

    def child():
        assert torch.equal(compiled(x), expected)
        assert len(os.listdir("/proc/self/task")) == 2
        assert torch.ones(1 << 20).sum() == 1 << 20  # Without mutsafe, the parent would have started no pool.

    return _succeeds_in_a_child(child) and torch.equal(compiled(x), expected)


@needs_fork
def test_a_forked_child_runs_kernels_and_eager_on_threads(cc):
    assert in_fresh_process(_fork_after_a_call)


# The child loads mutsafe after its parent has started the pool. Twenty tensors are enough work for new threads.
_LATE_LOADING_CHILD = """
import os, signal, threading, torch
torch.set_num_threads(2)
def fn(xs):
    return [(x * 2 + 1).relu().double().floor() ** 2 % 7 for x in xs]
x = torch.arange(30_000.0)
[expected] = fn([x])
torch.ones(1 << 20).sum()
if child := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(120)

from mutsafe_backend.backend import mutsafe
compiled = torch.compile(fn, backend=mutsafe, options={"target": "c", "strict": True})
def check(count):
    print(all(torch.equal(each, expected) for each in compiled([x.clone() for _ in range(count)])), flush=True)
check(1)
check(20)

def outlive():
    threading.main_thread().join()
    check(2)
threading.Thread(target=outlive).start()
"""


@needs_fork
def test_a_child_that_inherits_a_dead_pool_and_a_thread_that_outlives_main(cc):
    done = subprocess.run([sys.executable, "-c", _LATE_LOADING_CHILD], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 3), done.stderr


def test_parallel_map_keeps_order_and_raises_the_error():
    assert parallel_map(str, range(50)) == list(map(str, range(50))) and parallel_map(str, []) == []
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda n: 1 / n, range(-9, 9))


def test_parallel_map_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert parallel_map(abs, [-1, -2, -3]) == [1, 2, 3]


def _flushing_case(compile):
    def arithmetic(x, wide):
        neutral = x * 1, x / 1.0, x * -1, x - 0, wide * 1
        return (x * 2 + x).neg() * 3 / 7, wide * 0.5, x * 1e30, x.clone(), x != 0, *neutral

    def bits(results):
        return [each.view(torch.uint8) for each in results]

    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()  # The pool's threads start with the mode off, and keep it.
    fn = compile(arithmetic)
    wide = torch.ones(_BELOW_EAGERS_GRAIN, dtype=torch.float64)
    arguments = (wide * 1e-40).float(), wide * 1e-310
    results = []
    for flushes in (False, True, False):
        torch.set_flush_denormal(flushes)
        results.append(bits(fn(*arguments)))
    return results


def _compare_flushing():
    assert_matches_eager(_flushing_case, target="c")


def test_every_thread_flushes_denormals_when_the_caller_does(cc):
    in_fresh_process(_compare_flushing)
