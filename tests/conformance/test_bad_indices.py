"""An index that eager refuses is refused, and harms nothing."""

import functools

import pytest
import torch
import torch.nn.functional as F

from mutsafe_backend import MutsafeWarning
from tests.support import conformance, outcome, ramp


@conformance
def test_bad_indices_raise(compile):
    """An index that eager refuses is refused, and the next call works."""
    x, results = torch.randn(3, 4), []
    programs = [
        (lambda x, i: x[i] + 1, 3),
        (lambda x, i: x[i] + 1, -4),
        (lambda x, i: F.embedding(i, x) + 1, -1),
        (lambda x, i: x.index_add(0, i, x[:2]), -1),
        (lambda x, i: F.cross_entropy(x[:2], i), -1),
        (lambda x, i: x.gather(1, i[None]) + 1, 2**40),
    ]
    for program, bad in programs:
        f = compile(program)
        results += [outcome(functools.partial(f, x, torch.tensor([0, bad]))), f(x, torch.tensor([0, 1]))]
    return results


@conformance
def test_bad_index_writes_nothing_outside(compile):
    """A refused write leaves the memory around its target alone."""

    def f(rows, where):
        rows[where] = 7.0

    arena = torch.zeros(64, 4096)
    return outcome(lambda: compile(f)(arena[8:16], torch.tensor([11, 30]))), arena


@conformance
def test_write_after_a_library_call_that_fails_does_not_happen(compile):
    def f(x, table, places):
        doubled, taken = x * 2, table.take(places)
        x.add_(1)
        return doubled, taken

    x = torch.zeros(3)
    return outcome(lambda: compile(f)(x, torch.ones(2), torch.tensor([5]))), x


@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_beyond_the_storage_raises(compile, dynamic):
    f = compile(lambda x: x.as_strided((2 * len(x),), (1,)) * 2, dynamic=dynamic, options={"strict": False})
    memory = ramp(10)
    assert torch.equal(f(memory[:4]), memory[:8] * 2)
    for x in (memory[:6], ramp(4)):
        with pytest.warns(MutsafeWarning, match="beyond the end"), pytest.raises(RuntimeError, match="out of bounds"):
            f(x)
