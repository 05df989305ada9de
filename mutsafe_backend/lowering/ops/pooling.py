"""Pooling over small windows, which are spelled out element by element."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...ir.arithmetic import floordiv, less, maximum, minimum
from ...ir.expr import Expr, all_of, below, is_inside, position, where
from ...ir.index import Index, hint, product
from ...ir.layout import axes
from ...ir.values import View
from ..builder import Builder, counting_type
from ..table import aten, require, rule

_LARGEST_WINDOW = 25

Pair = Sequence[int]


@dataclass(frozen=True)
class _Axis:
    """One of the two dimensions that windows slide along."""

    window: int
    stride: int
    padding: int
    size: Index  # Of the input.

    def start(self, pooled: Index) -> Index:
        return pooled * self.stride - self.padding

    def members(self, pooled: Index) -> list[Index]:
        return [self.start(pooled) + step for step in range(self.window)]

    def covering(self, at: Index) -> list[Index]:
        """The windows that may hold a position, first to last."""
        last = floordiv(at + self.padding, self.stride)
        return [last - back for back in reversed(range(math.ceil(self.window / self.stride)))]

    def length(self, pooled: Index, counts_padding: bool) -> Index:
        start, margin = self.start(pooled), self.padding if counts_padding else 0
        return minimum(start + self.window, self.size + margin) - maximum(start, -margin)


def _plane(x: View, window: Pair, stride: Pair, padding: Pair, dilation: Pair = (1,)) -> list[_Axis]:
    pairs = [[numbers[0], numbers[-1]] for numbers in (window, stride or window, padding)]
    require(all(isinstance(number, int) for pair in pairs for number in pair) and set(dilation) == {1})
    require(math.prod(pairs[0]) <= _LARGEST_WINDOW, "its window is too large to unroll")
    require(x.dtype.is_floating_point)
    require(all(less(0, size) for size in x.sizes[-2:]))
    return [_Axis(*numbers) for numbers in zip(*pairs, x.sizes[-2:])]


def _clamped(place: Sequence[Index], x: View) -> list[Index]:
    """The nearest place in the tensor's plane. Reading there needs no mask."""
    return [minimum(maximum(c, 0), size - 1) for c, size in zip(place, x.sizes[-2:])]


def _is_inside(place: Sequence[Index], x: View) -> Expr:
    return all_of(map(is_inside, place, x.sizes[-2:]))


def _number(place: Sequence[Index], x: View) -> Expr:
    """The index that max pooling returns for a place in the plane."""
    return position(place[0] * x.sizes[-1] + place[1]).to(counting_type(product(x.sizes[-2:])))


def _windows(plane: Sequence[_Axis], at: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
    return itertools.product(*(axis.covering(c) for axis, c in zip(plane, at[-2:])))


def _members(plane: Sequence[_Axis], at: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
    return itertools.product(*(axis.members(c) for axis, c in zip(plane, at[-2:])))


def _require_quick_gather(b: Builder) -> None:
    """Unless neighbouring lanes read the same window, ATen's scatter is quicker than a gather in C."""
    has_channels_innermost = b.out.ndim == 4 and hint(b.out.layout.strides[1]) == 1
    require(b.emitter_for(b.device) == "triton" or has_channels_innermost, "it is not channels-last")


@rule(aten.max_pool2d_with_indices, fusible=False)
def _max_pool(b: Builder, x: View, window: Pair, stride: Pair, padding: Pair, dilation: Pair, _: bool) -> list[Expr]:
    at = axes(b.out.sizes)
    # A place in the padding stands for a neighbour in the same window, and seeing that twice changes nothing.
    places = [_clamped(place, x) for place in _members(_plane(x, window, stride, padding, dilation), at)]
    (best, found), *others = ((b.widened(x, (*at[:-2], *place)), _number(place, x)) for place in places)
    for element, number in others:
        wins = (element > best) | element.ne(element)
        best, found = where(wins, element, best), where(wins, number, found)
    return [best, found]


@rule(aten.max_pool2d_with_indices_backward, fusible=False)
def _max_pool_backward(
    b: Builder, grad: View, x: View, window: Pair, stride: Pair, padding: Pair, dilation: Pair, _: bool, found: View
) -> Expr:
    require(grad.sizes == found.sizes)
    _require_quick_gather(b)
    at = axes(b.out.sizes)
    own = _number(at[-2:], x)

    def share(pooled: Sequence[Index]) -> Expr:
        source = (*at[:-2], *_clamped(pooled, grad))
        return where(_is_inside(pooled, grad) & b.load(found, source, own.dtype).eq(own), b.widened(grad, source), 0)

    return functools.reduce(operator.add, map(share, _windows(_plane(x, window, stride, padding, dilation), at)))


def _divided(b: Builder, total: Expr, plane: Sequence[_Axis], pooled: Sequence[Index], *options: Index | None) -> Expr:
    counts_padding, divisor = options
    lengths = (axis.length(c, bool(counts_padding)) for axis, c in zip(plane, pooled))
    return total / b.load(product(lengths) if divisor is None else divisor, (), total.dtype)


@rule(aten.avg_pool2d, fusible=False)
def _average_pool(b: Builder, x: View, window: Pair, stride: Pair, padding: Pair, _: bool, *options: Index) -> Expr:
    at, plane = axes(b.out.sizes), _plane(x, window, stride, padding)
    terms = (where(_is_inside(p, x), b.widened(x, (*at[:-2], *_clamped(p, x))), 0) for p in _members(plane, at))
    return _divided(b, functools.reduce(operator.add, terms), plane, at[-2:], *options)


@rule(aten.avg_pool2d_backward, fusible=False)
def _average_pool_backward(
    b: Builder, grad: View, x: View, window: Pair, stride: Pair, padding: Pair, _: bool, *options: Index
) -> Expr:
    _require_quick_gather(b)
    at, plane = axes(b.out.sizes), _plane(x, window, stride, padding)

    def share(pooled: Sequence[Index]) -> Expr:
        holds = all_of(below(c, axis.start(p) + axis.window) for axis, p, c in zip(plane, pooled, at[-2:]))
        element = _divided(b, b.widened(grad, (*at[:-2], *_clamped(pooled, grad))), plane, pooled, *options)
        return where(_is_inside(pooled, grad) & holds, element.rounded(grad.dtype), 0)

    return functools.reduce(operator.add, map(share, _windows(plane, at)))
