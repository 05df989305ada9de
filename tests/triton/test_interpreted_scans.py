"""Scans and reductions of tuples give torch's results in the interpreter, and in the PTX that Triton makes of them."""

import math

import pytest
import torch

from mutsafe_backend.runtime.triton_devices import Variant, device_for

from . import fence
from .scrutiny import in_mode

ROWS, COLUMNS = 4, 64
TEXT = """
@triton.jit
def add(a, b):
    return a + b

@triton.jit
def multiply(a, b):
    return a * b

@triton.jit
def larger(a, i, b, j):
    is_later = (b >= a) | (b != b)
    return tl.where(is_later, b, a), tl.where(is_later, j, i)

@triton.jit
def first_largest(a, i, b, j):
    is_tie = (a == b) | ((a != a) & (b != b))
    is_first = tl.where(is_tie, i < j, (a > b) | (a != a))
    return tl.where(is_first, a, b), tl.where(is_first, i, j)

@triton.jit
def logaddexp(a, b):
    high, low = tl.where(a > b, a, b), tl.where(a > b, b, a)
    return tl.where(high == low, high + 0.6931471805599453, high + libdevice.log1p(libdevice.exp(low - high)))

@triton.jit
def kernel(source, values, indices, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = tl.load(source + at)
    i = at // COLUMNS if {axis} == 0 else at % COLUMNS
    {statement}
    tl.store(values + at, x)
    tl.store(indices + at, i)
"""
SCANS = {
    "x = tl.cumsum(x, {axis}, {reverse})": torch.cumsum,
    "x = tl.associative_scan(x, {axis}, add, {reverse})": torch.cumsum,
    "x, = tl.associative_scan((x,), {axis}, multiply, reverse={reverse})": torch.cumprod,
    "x = tl.associative_scan(x, {axis}, logaddexp, {reverse})": torch.logcumsumexp,
    "x, i = tl.associative_scan((x, i), {axis}, larger, {reverse})": torch.cummax,
}


def awkward_rows():
    x = torch.randint(1, 9, (ROWS, COLUMNS)) / 4  # Many elements tie.
    x[1, 20] = x[1, 41] = math.nan
    x[2, :3] = x[2, -3:] = -math.inf
    x[3, 30:32] = math.inf
    return x


def run(statement, x, mode, **fields):
    text = TEXT.format(statement=statement.format(**fields), **fields)
    variant = Variant(text, "kernel", ("*fp32", "*fp32", "*i32"), (1, 1, 1), (ROWS, COLUMNS), 2, False)
    tensors = x, torch.empty_like(x), torch.empty_like(x, dtype=torch.int32)
    with in_mode(mode), fence.within(tensors):
        assert device_for(x.device).runner(variant)(1, [each.data_ptr() for each in tensors]) == 0
    return tensors[1], tensors[2].long()


@pytest.mark.parametrize("statement", SCANS)
@pytest.mark.parametrize(
    "axis, reverse, mode",
    [(0, False, None), (0, True, None), (1, False, None), (1, True, None), (1, True, "simulated")],
)
def test_a_scan(statement, axis, reverse, mode):
    x, flipped = awkward_rows(), [axis] * reverse
    values, indices = run(statement, x, mode, axis=axis, reverse=reverse)
    expected = SCANS[statement](x.flip(flipped), axis)
    if isinstance(expected, tuple):
        expected, places = expected
        assert torch.equal(indices.flip(flipped), x.size(axis) - 1 - places if reverse else places)
    torch.testing.assert_close(values.flip(flipped), expected, equal_nan=True)


@pytest.mark.parametrize("axis, mode", [(0, None), (1, None), (1, "simulated")])
def test_a_reduction_of_a_tuple(axis, mode):
    x = awkward_rows()
    statement = "x, i = tl.reduce((x, i), {axis}, first_largest); x = tl.expand_dims(x, {axis})"
    values, indices = run(statement + "; i = tl.expand_dims(i, {axis})", x, mode, axis=axis)
    expected = x.max(axis, keepdim=True)
    torch.testing.assert_close(values, expected.values.expand_as(x), equal_nan=True)
    assert torch.equal(indices, expected.indices.expand_as(x))
