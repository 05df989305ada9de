"""The GPU's launch path, as far as a mock driver takes it."""

import ast
import os
import threading
import time

import pytest
import torch

from mutsafe_backend.codegen.triton import emit, sharing
from mutsafe_backend.ir.expr import Reduce
from mutsafe_backend.ir.index import Symbol
from mutsafe_backend.runtime import triton_devices

from .kernels import Bench, loops

N = Symbol("n", 0, 64)


@pytest.fixture
def compiled(monkeypatch):
    """The variants that go to Triton's compiler."""
    variants, compile_for = [], triton_devices.compile_for
    monkeypatch.setattr(triton_devices, "compile_for", lambda *args: variants.append(args[1]) or compile_for(*args))
    return variants


def increment(bench, x, length=None):
    over = loops(len(x) if length is None else length)
    return bench.kernel(over, (), bench.define(x, over, bench.load(x, *over) + 1))


def test_a_launch_uses_the_kernels_device_and_its_current_stream(driver):
    bench, x = Bench("cuda:1"), torch.zeros(5000)
    (built,) = emit([[increment(bench, x)]])
    built.launch(x, x)
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(1, 101)]
    assert driver.device == 0 and x.eq(1).all()


def test_a_profiler_that_hooks_into_triton_hears_of_each_launch(driver, monkeypatch):
    from triton import knobs

    x, heard = torch.zeros(64), []
    (built,) = emit([[increment(Bench("cuda:0"), x)]])
    built.launch(x, x)
    monkeypatch.setattr(knobs.runtime.launch_enter_hook, "calls", [lambda launch: heard.append(launch.get()["name"])])
    built.launch(x, x)
    assert heard == ["test_kernel"] and x.eq(2).all()


def test_a_later_call_takes_its_own_tensors_and_stream(driver):
    first, second = ([torch.zeros(size) for size in (8, 4000)] for _ in range(2))
    (built,) = emit([[increment(Bench("cuda:0"), x) for x in first]])
    built.launch(first[0], first[0], first[1], first[1])
    driver.first_stream = 200
    built.launch(second[0], second[0], second[1], second[1])
    assert [launch.stream for launch in driver.launches] == [100, 200]
    assert all(x.eq(1).all() for x in first + second)


def test_equal_kernels_compile_once_and_before_the_first_call(driver, compiled):
    bench, tensors = Bench("cuda:0"), [torch.zeros(size) for size in (64, 4096, 20000)]
    built = emit([[increment(bench, x)] for x in tensors])
    assert len(compiled) == 1
    for batch, x in zip(built, tensors):
        batch.launch(x, x)
    assert len(compiled) == 1 and all(x.eq(1).all() for x in tensors)


def test_kernels_compile_in_parallel_but_are_parsed_one_at_a_time(driver, monkeypatch):
    parse, inside, crowds, threads = ast.parse, [], set(), set()

    def slow_parse(*args, **keywords):
        inside.append(None)
        time.sleep(0.05)
        crowds.add(len(inside))
        threads.add(threading.get_ident())
        inside.pop()
        return parse(*args, **keywords)

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(ast, "parse", slow_parse)
    emit([[increment(Bench("cuda:0"), torch.zeros(64, dtype=dtype))] for dtype in (torch.float32, torch.int32)])
    assert len(threads) == 2 and crowds == {1}


def test_a_later_call_may_be_misaligned_ragged_or_empty(driver, compiled):
    memory = torch.zeros(128)
    (built,) = emit([[increment(Bench("cuda:0"), memory, N)]])
    expected = memory.clone()
    for start, length in [(0, 64), (1, 64), (0, 63), (0, 0), (0, 32), (3, 32)]:
        built.launch(memory[start:], memory[start:], length)
        expected[start : start + length] += 1
    assert torch.equal(memory, expected)
    assert (len(driver.launches), len(compiled)) == (5, 3)


def test_two_hundred_tensors_take_a_handful_of_launches(driver):
    bench = Bench("cuda:0")
    tensors = [torch.zeros(size) for size in [*range(4, 780, 4), 5000, 0, 1, 7, 3001, 2048]]
    kernels = [increment(bench, x) for x in tensors]
    (built,) = emit([kernels])
    built.launch(*(argument for kernel in kernels for argument in bench.arguments(kernel)))
    assert len(tensors) == 200 and len(driver.launches) <= 6
    assert all(x.eq(1).all() for x in tensors)


def test_a_program_of_a_large_shared_launch_takes_several_blocks(driver, monkeypatch):
    monkeypatch.setattr(sharing, "_PLENTY_OF_PROGRAMS", 4)
    bench, memory = Bench("cuda:0"), torch.zeros(6, 8192)
    lengths = [8, 1024, 1028, 3072, 7000, 8192]  # 1, 1, 2, 3, 7 and 8 blocks, which go in fives.
    kernels = [increment(bench, row[:length]) for row, length in zip(memory, lengths)]
    (built,) = emit([kernels])
    built.launch(*(argument for kernel in kernels for argument in bench.arguments(kernel)))
    assert [launch.programs for launch in driver.launches] == [8]
    assert torch.equal(memory, (torch.arange(8192) < torch.tensor(lengths)[:, None]).float())


def test_a_batch_of_different_kernels(bench):
    flat, rows = [torch.zeros(size) for size in (3, 9, 21)], [torch.rand(5, 6) for _ in range(3)]
    sums = torch.empty(3, 5)
    i, j = loops(5, 6)
    kernels = [increment(bench, x) for x in flat]
    for x, out in zip(rows, sums):
        kernels.append(bench.kernel((i,), (j,), bench.define(out, (i,), Reduce("add", (j,), bench.load(x, i, j)))))
    (built,) = emit([kernels])
    built.launch(*(argument for kernel in kernels for argument in bench.arguments(kernel)))
    assert all(x.eq(1).all() for x in flat)
    torch.testing.assert_close(sums, torch.stack(rows).sum(2))


def test_autotuning_keeps_the_fastest_and_updates_once(driver):
    driver.cost = lambda launch: launch.warps
    x = torch.zeros(4096)
    for calls in (1, 2):  # The second finds the winner on disk.
        (built,) = emit([[increment(Bench("cuda:0"), x)]], autotune=True)
        built.launch(x, x)
        assert x.eq(calls).all()
        assert len({(trial.warps, trial.constants) for trial in driver.trials}) == len(driver.trials) > 2
        assert driver.launches[-1].warps == min(trial.warps for trial in driver.trials) < driver.trials[0].warps


def test_autotuning_waits_until_a_capture_is_over(driver):
    x = torch.zeros(4096)
    (built,) = emit([[increment(Bench("cuda:0"), x)]], autotune=True)
    driver.capturing = True
    built.launch(x, x)
    assert not driver.trials
    driver.capturing = False
    built.launch(x, x)
    assert driver.trials and x.eq(2).all()
