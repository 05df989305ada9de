"""Scans and reductions give torch's results in the interpreter, and in the PTX that Triton makes of them."""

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
def larger(a, b):
    return tl.where((b >= a) | (b != b), b, a)

@triton.jit
def logaddexp(a, b):
    high, low = tl.where(a > b, a, b), tl.where(a > b, b, a)
    return tl.where(high == low, high + 0.6931471805599453, high + libdevice.log1p(libdevice.exp(low - high)))

@triton.jit
def kernel(source, values, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = tl.load(source + at)
    {statement}
    tl.store(values + at, x)
"""
STATEMENTS = {
    "x = tl.associative_scan(x, {axis}, add)": torch.cumsum,
    "x = tl.associative_scan(x, {axis}, multiply)": torch.cumprod,
    "x = tl.associative_scan(x, {axis}, logaddexp)": torch.logcumsumexp,
    "x = tl.associative_scan(x, {axis}, larger)": lambda x, axis: x.cummax(axis).values,
    "x = tl.reduce(x, {axis}, larger, keep_dims=True)": lambda x, axis: x.amax(axis, keepdim=True).expand_as(x),
}


def awkward_rows():
    x = torch.randint(1, 9, (ROWS, COLUMNS)) / 4  # Many elements tie.
    x[1, 20] = x[1, 41] = math.nan
    x[2, :3] = x[2, -3:] = -math.inf
    x[3, 30:32] = math.inf
    return x


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.parametrize("axis, mode", [(0, None), (1, None), (1, "simulated")])
def test_a_scan_or_a_reduction(statement, axis, mode):
    text = TEXT.format(statement=statement.format(axis=axis))
    variant = Variant(text, "kernel", ("*fp32", "*fp32"), (1, 1), (ROWS, COLUMNS), 2, False)
    tensors = x, values = awkward_rows(), torch.empty(ROWS, COLUMNS)
    with in_mode(mode), fence.within(tensors):
        assert device_for(x.device).runner(variant)(1, [each.data_ptr() for each in tensors]) == 0
    torch.testing.assert_close(values, STATEMENTS[statement](x, axis), equal_nan=True)
