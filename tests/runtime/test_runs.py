"""Consecutive C kernels are one native call, with their small temporaries in one workspace."""

import threading

import pytest
import torch
from torch.profiler import profile

from mutsafe_backend.diagnostics.record import recording
from tests.support import Compiler, assert_same
from tests.support.plans import kernels

compile = Compiler(strict=True, target="c")


def layers(x, weight):
    for _ in range(6):
        x = (x @ weight).softmax(-1)
    return x


def smoothed(x):
    for _ in range(6):
        x = (x - x.mean()).cumsum(-1).flip(0).sin()
    return x


def launcher_of(program, *args, **settings):
    with recording() as compilations:
        assert_same(program(*args), compile(program, **settings)(*args))
    return compilations[0].launcher.source


def test_a_chain_of_kernels_is_one_call_and_two_allocations():
    source = launcher_of(layers, torch.randn(3, 32), torch.randn(32, 32))
    assert (source.count("kernels"), source.count("empty_on_")) == (1, 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_large_temporaries_are_freed_as_they_die(dynamic):
    x = torch.zeros((4, 8) if dynamic else (1024, 1024))  # A later call may have any size.
    alive, most = set(), 0
    for line in launcher_of(smoothed, x, dynamic=dynamic).splitlines():
        if "empty_on_huge_pages" in line:
            alive.add(line.split()[0])
        elif line.startswith("    del"):
            alive.difference_update(line.replace(",", "").split())
        most = max(most, len(alive))
    assert most == 2


def test_a_failed_check_names_its_own_line_and_stops_later_writes():
    def program(table, first, second, state):
        rows = table[first].softmax(-1)
        state += rows.t().gather(1, second).sum(0)

    table, good, state = torch.randn(5, 7), torch.tensor([0, 4, 2]), torch.zeros(3)
    compiled = compile(program)
    with recording() as compilations:
        with pytest.raises(IndexError, match=r"table\[first\]"):
            compiled(table, good + 1, torch.zeros(7, 3, dtype=torch.int64), state)
        with pytest.raises(RuntimeError, match=r"rows\.t\(\)\.gather"):
            compiled(table, good, torch.full((7, 3), 3), state)
    assert not state.any() and compilations[0].launcher.source.count("if failed") == 1


def test_threads_do_not_share_a_workspace():
    compiled, weight, wrong = compile(layers), torch.randn(64, 64), []
    inputs = torch.randn(4, 8, 64)
    expected = [compiled(x, weight) for x in inputs]

    def repeat(x, result):
        wrong.extend(n for n in range(200) if not torch.equal(compiled(x, weight), result))

    threads = [threading.Thread(target=repeat, args=pair) for pair in zip(inputs, expected)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_the_profiler_names_each_kernel_of_a_run():
    compiled, args = compile(layers), (torch.randn(3, 32), torch.randn(32, 32))
    with recording() as compilations:
        expected = compiled(*args)
    with profile() as profiler:
        assert torch.equal(compiled(*args), expected)
    named = [event.name for event in profiler.events() if event.name.startswith("fused")]
    assert named == [kernel.name for kernel in kernels(compilations)]
