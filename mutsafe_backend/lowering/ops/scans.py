"""Cumulative sums, products and extrema."""

from typing import Any

import torch

from ...ir.expr import Expr, Scan, ScanCombiner, position, where
from ...ir.index import Index, Var, hint
from ...ir.layout import axes, loops_of
from ...ir.values import View
from ...machine import GPU
from ..builder import Builder, arithmetic_type
from ..table import Rule, aten, require, rule
from .casts import cast


def _along(b: Builder, x: View, dim: int) -> tuple[tuple[Index, ...], Index]:
    """The coordinates of an element of `x`, and the one that is scanned."""
    at = axes(x.sizes)
    step = at[dim] if at else 0
    if b.device.type == "cuda" and isinstance(step, Var):
        # One program scans a row, so a few long rows would leave a GPU idle. ATen's scan divides them.
        length = hint(step.extent)
        require(length < GPU.long_row or hint(x.layout.numel) >= length * GPU.busy_rows, "it has few, long rows")
    return at, step


def _scan(combiner: ScanCombiner, step: Index, term: Expr) -> Expr:
    return Scan(combiner, step, term) if isinstance(step, Var) else term


def _running_total(combiner: ScanCombiner) -> Rule:
    def lower(b: Builder, x: View, dim: int, *, dtype: Any = None) -> Expr:
        result = b.out.dtype
        require(result != torch.bool)
        at, step = _along(b, x, dim)
        state = arithmetic_type(result) if result.is_floating_point or result.itemsize == 8 else torch.int32
        # The CPU's kernels carry float32 in float64. A GPU regroups a product, and there a group could overflow.
        if state == torch.float32 and (result == state if b.device.type == "cpu" else combiner == "mul"):
            state = torch.float64
        term = cast(b, b.load(x, at), result).to(state)
        # A sum starts from 0.0, so a lone -0.0 loses its sign.
        return term + 0 if combiner == "add" and at and step == 0 else _scan(combiner, step, term)

    return lower


rule(aten.cumsum.default, fusible=False)(_running_total("add"))
rule(aten.cumprod.default, fusible=False)(_running_total("mul"))
rule(aten.logcumsumexp.default, aten._logcumsumexp.default, fusible=False)(_running_total("logaddexp"))


def _running_extremum(combiner: ScanCombiner) -> Rule:
    def lower(b: Builder, x: View, dim: int) -> list[Expr]:
        at, step = _along(b, x, dim)
        is_narrow = x.dtype.itemsize < 4 and not x.dtype.is_floating_point
        element = b.load(x, at, torch.int32 if is_narrow else arithmetic_type(x.dtype))
        best = b.stored(_scan(combiner, step, element), loops_of(at))
        # The index is the last place that has held the extremum. Every NaN is one.
        return [best, _scan("cummax", step, where(element.eq(best) | element.ne(element), position(step), 0))]

    return lower


rule(aten.cummax.default, fusible=False)(_running_extremum("cummax"))
rule(aten.cummin.default, fusible=False)(_running_extremum("cummin"))
