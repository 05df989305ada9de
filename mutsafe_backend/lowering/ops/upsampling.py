"""Upsampling: nearest by a power of two, forward and backward, and linear forward."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from ...ir.arithmetic import exact_quotient, floordiv, less, minimum
from ...ir.expr import Expr, apply, const, position
from ...ir.index import Index, Lookup
from ...ir.layout import axes, loops_of
from ...ir.values import View
from ..builder import Builder, arithmetic_type
from ..table import aten, require, rule
from .cuda import multiply_add

_LARGEST_BLOCK = 16
_NEAREST = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]


def _factors(small: View, large: View, scales: Sequence[Any]) -> list[int]:
    """The scale of each dimension. It must be a power of two, for which alone eager's rounded reciprocal is exact."""
    factors = []
    for old, new, scale in zip(small.sizes[2:], large.sizes[2:], scales):
        factor = exact_quotient(new, old)
        require(isinstance(factor, int) and factor.bit_count() == 1, "its scale is no power of two")
        require(scale in (None, factor))
        assert isinstance(factor, int)
        factors.append(factor)
    return factors


@rule(*(getattr(aten, name) for name in _NEAREST), fusible=False)
def _nearest(b: Builder, x: View, size: list[Index], *scales: Any) -> Expr:
    require(x.dtype.is_floating_point)
    at = axes(b.out.sizes)
    return b.load(x, (*at[:2], *map(floordiv, at[2:], _factors(x, b.out, scales))))


@rule(*(getattr(aten, f"{name}_backward") for name in _NEAREST))
def _nearest_backward(b: Builder, grad: View, size: list[Index], input_size: list[Index], *scales: Any) -> Expr:
    at, factors = axes(b.out.sizes), _factors(b.out, grad, scales)
    require(math.prod(factors) <= _LARGEST_BLOCK)
    block = itertools.product(*([c * factor + step for step in range(factor)] for c, factor in zip(at[2:], factors)))
    return functools.reduce(operator.add, (b.widened(grad, (*at[:2], *place)) for place in block))


def _between(b: Builder, c: Index, old: Index, new: Index, aligns_corners: bool, scale: Any) -> tuple[Index, Expr]:
    """The old position at or before a new one, and the weight of the next."""
    require(less(0, old) and less(old, new) and isinstance(scale, float | None))
    at, before, after = (position(each).to(arithmetic_type(b.out.dtype)) for each in (c, old, new))
    if aligns_corners:
        source = (before - 1) / (after - 1) * at
    else:
        ratio = const(1 / scale, at.dtype) if scale else before / after
        source = apply("maximum", multiply_add(b, ratio, at + 0.5, const(-0.5, at.dtype)), 0)
    whole = apply("minimum", source.to(torch.int64), position(old - 1))
    weight = b.stored(apply("minimum", source - whole.to(at.dtype), 1), loops_of([c]))
    return 0 if old == 1 else Lookup(b.stored(whole, loops_of([c])), old), weight


@rule(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d, fusible=False)
def _linear(b: Builder, x: View, size: list[Index], aligns_corners: bool, *scales: Any) -> Expr:
    require(x.dtype.is_floating_point)
    at = axes(b.out.sizes)
    dims = zip(at[2:], x.sizes[2:], b.out.sizes[2:], scales)
    neighbours = [_between(b, c, old, new, aligns_corners, scale) for c, old, new, scale in dims]

    def blended(*place: Index) -> Expr:
        if len(place) == x.ndim:
            return b.widened(x, place)
        low, weight = neighbours[len(place) - 2]
        high = minimum(low + 1, x.sizes[len(place)] - 1)
        return blended(*place, low) * (1 - weight) + blended(*place, high) * weight

    return blended(*at[:2])
