"""Sums, extrema, variances and norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...ir.arithmetic import less
from ...ir.expr import Combiner, Expr, apply, const, position, where
from ...ir.index import Var
from ...ir.layout import Layout, axes, iterations
from ...ir.values import View
from ..builder import Builder, Over, arithmetic_type, counting_type, partition_loops
from ..table import Rule, aten, require, rule
from .casts import cast
from .pointwise import power

Dims = Sequence[int] | int | None


def _loops(b: Builder, x: View, dims: Dims) -> tuple[Expr, tuple[Var, ...], tuple[Var, ...]]:
    """An element of `x`, the loops to keep, and the loops to reduce. No dimensions means all of them."""
    at = axes(x.sizes)
    return b.load(x, at), *partition_loops(at, [dims] if isinstance(dims, int) else dims or range(x.ndim))


def _accumulated(b: Builder, element: Expr, dtype: torch.dtype) -> Expr:
    wide = torch.int64 if dtype == torch.int64 else torch.int32
    return cast(b, element, dtype).to(arithmetic_type(dtype) if dtype.is_floating_point else wide)


def _total(combiner: Combiner) -> Rule:
    def lower(b: Builder, x: View, dims: Dims = None, keepdim: bool = False, *, dtype: Any) -> Over:
        require(b.out.dtype != torch.bool)
        element, keep, over = _loops(b, x, dims)
        # The order of the factors decides whether a product of floats overflows on its way, so ATen takes it.
        is_order_free = combiner == "add" or not b.out.dtype.is_floating_point or less(iterations(over), 3)
        require(is_order_free, "the order of its factors decides whether it overflows")
        return Over(keep, b.reduce(combiner, _accumulated(b, element, b.out.dtype), keep, over))

    return lower


rule(aten.sum.default, aten.sum.dim_IntList)(_total("add"))
rule(aten.prod.default, aten.prod.dim_int)(_total("mul"))


@rule(aten.mean.default, aten.mean.dim)
def _mean(b: Builder, x: View, dims: Dims = None, keepdim: bool = False, *, dtype: Any) -> Over:
    element, keep, over = _loops(b, x, dims)
    if b.device.type != "cuda":
        return Over(keep, b.mean(element.to(arithmetic_type(b.out.dtype)), keep, over))
    # CUDA's kernel gets its elements in the result's type, and multiplies their sum by a rounded factor.
    total = b.sum(_accumulated(b, element, b.out.dtype), keep, over)
    results, elements = (position(count).to(total.dtype) for count in (iterations(keep), x.layout.numel))
    return Over(keep, total * (results / elements))


def _truth(combiner: Combiner) -> Rule:
    def lower(b: Builder, x: View, dims: Dims = None, keepdim: bool = False) -> Over:
        require(dims != [])  # Here it means no dimension at all.
        element, keep, over = _loops(b, x, dims)
        return Over(keep, b.reduce(combiner, element.to(torch.bool).to(torch.int32), keep, over) > 0)

    return lower


rule(aten.any.default, aten.any.dim, aten.any.dims)(_truth("maximum"))
rule(aten.all.default, aten.all.dim, aten.all.dims)(_truth("minimum"))


def _extremum(combiner: Combiner, *, value: bool, index: bool) -> Rule:
    def lower(b: Builder, x: View, dims: Dims = None, keepdim: bool = False) -> list[Over]:
        element, keep, over = _loops(b, x, dims)
        require(less(0, iterations(over)), "the dimension may be empty, for which eager raises")
        element = _accumulated(b, element, x.dtype)
        best = b.reduce(combiner, element, keep, over)
        results = [best] if value else []
        if index:
            # The first place that holds the extremum. If any element is NaN, that is the extremum.
            count = iterations(over)
            dtype = counting_type(count)
            place = position(Layout.over(over).address(over)).to(dtype)
            candidate = where(element.eq(best) | element.ne(element), place, position(count - 1).to(dtype))
            results.append(b.reduce("minimum", candidate, keep, over))
        return [Over(keep, result) for result in results]

    return lower


rule(aten.amax, aten.max.default)(_extremum("maximum", value=True, index=False))
rule(aten.amin, aten.min.default)(_extremum("minimum", value=True, index=False))
rule(aten.max.dim)(_extremum("maximum", value=True, index=True))
rule(aten.min.dim)(_extremum("minimum", value=True, index=True))
rule(aten.argmax)(_extremum("maximum", value=False, index=True))
rule(aten.argmin)(_extremum("minimum", value=False, index=True))


def _spread(*, root: bool, with_mean: bool) -> Rule:
    def lower(b: Builder, x: View, dims: Dims, *, correction: Any, keepdim: bool) -> list[Over]:
        element, keep, over = _loops(b, x, dims)
        # The CPU's kernel accumulates in float64, where no square of a narrower number vanishes or overflows.
        is_widened = x.dtype in (torch.float32, torch.bfloat16) and b.device.type == "cpu"
        mean, squares = b.moments(element.to(torch.float64 if is_widened else arithmetic_type(x.dtype)), keep, over)
        lost = b.load(1 if correction is None else correction, (), squares.dtype)
        variance = squares / apply("maximum", position(iterations(over)).to(squares.dtype) - lost, 0)
        spread = Over(keep, apply("sqrt", variance) if root else variance)
        return [spread, Over(keep, mean)] if with_mean else [spread]

    return lower


rule(aten.var.correction)(_spread(root=False, with_mean=False))
rule(aten.std.correction)(_spread(root=True, with_mean=False))
rule(aten.var_mean.correction)(_spread(root=False, with_mean=True))
rule(aten.std_mean.correction)(_spread(root=True, with_mean=True))


@rule(aten.linalg_vector_norm)
def vector_norm(b: Builder, x: View, order: Any, dims: Dims, keepdim: bool, *, dtype: Any) -> Over:
    require(isinstance(order, int | float))
    element, keep, over = _loops(b, x, dims)
    require(less(0, iterations(over)) or 0 <= order < math.inf)
    element = element.to(arithmetic_type(dtype or x.dtype))
    magnitude = apply("abs", element)
    if order == 0:
        return Over(keep, b.sum(element.ne(0).to(element.dtype), keep, over))
    if math.isinf(order) or not over:
        return Over(keep, b.reduce("maximum" if order > 0 else "minimum", magnitude, keep, over))
    total = b.sum(power(element if order == 2 else magnitude, const(order, element.dtype)), keep, over)
    return Over(keep, power(total, const(1 / order, element.dtype)))
