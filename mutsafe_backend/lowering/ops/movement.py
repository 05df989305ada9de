"""Operators that rearrange elements in ways that a view cannot."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...ir.arithmetic import divide, floordiv, less, maximum, minimum, mod, nonnegative, within
from ...ir.expr import TRUE, Expr, all_of, below, const, is_inside, where
from ...ir.index import Index
from ...ir.layout import Layout, axes
from ...ir.traversal import guarded
from ...ir.values import View
from ..builder import Builder, replaced
from ..table import Rule, aten, require, rule
from ..writes import assign
from .scatters import normalized_index, sliced

# With more pieces than this, a chain of tests in every element costs more than a loop for each piece.
_MOST_SELECTED_PIECES = 4


def placed(b: Builder, x: View, coordinates: Sequence[Index], otherwise: Expr, also: Sequence[Expr] = ()) -> Expr:
    """The element of `x` at `coordinates` if they lie inside it and the conditions `also` hold."""
    tests = [test for c, size in zip(coordinates, x.sizes) for test in (~below(c, 0), below(c, size))]
    inside = all_of([*tests, *also])
    element = b.load(x, [within(c, size) for c, size in zip(coordinates, x.sizes)], otherwise.dtype)
    return where(inside, guarded(element, inside), otherwise)


@rule(aten.cat)
def _cat(b: Builder, tensors: list[View], dim: int) -> Expr | View:
    pieces = [x for x in tensors if x.layout.numel != 0]
    at, dim = axes(b.out.sizes), dim % b.out.ndim
    starts: list[Index] = [0]
    for x in pieces:
        starts.append(starts[-1] + x.sizes[dim])
    if len(pieces) > _MOST_SELECTED_PIECES:
        result = b.allocate(b.temporary(b.out.dtype, b.out.layout)).whole()
        for x, start in zip(pieces, starts):
            result = assign(b, result, replace(sliced(result.layout, dim, start, x.sizes[dim]), sizes=x.sizes), x)
        return result
    element = None
    for x, start, end in reversed(list(zip(pieces, starts, starts[1:]))):
        piece = b.load(x, replaced(at, dim, within(at[dim] - start, x.sizes[dim])), b.out.dtype)
        piece = guarded(piece, ~below(at[dim], start) & (below(at[dim], end) if element else TRUE))
        element = where(below(at[dim], end), piece, element) if element else piece
    assert element
    return element


@rule(aten.stack)
def _stack(b: Builder, tensors: list[View], dim: int) -> Expr | View:
    dim %= b.out.ndim

    def unsqueezed(x: View) -> View:
        sizes, strides = ((*each[:dim], 1, *each[dim:]) for each in (x.sizes, x.layout.strides))
        return replace(x, layout=Layout(sizes, strides, x.layout.offset))

    return _cat(b, [unsqueezed(x) for x in tensors], dim)


@rule(aten.constant_pad_nd)
def _pad(b: Builder, x: View, padding: list[Index], value: Any) -> Expr:
    at = list(axes(b.out.sizes))
    for distance, before in enumerate(padding[::2]):
        at[-1 - distance] -= before
    return placed(b, x, at, b.load(value, (), b.out.dtype))


@rule(aten.slice_backward)
def _slice_backward(b: Builder, grad: View, sizes: Any, dim: int, start: Index, end: Index, step: Index) -> Expr:
    require(isinstance(step, int))
    at = axes(b.out.sizes)
    distance = at[dim] - normalized_index(start, b.out.sizes[dim])
    is_hit = below(divide(distance, step)[1], 1)
    return placed(b, grad, replaced(at, dim, floordiv(distance, step)), const(0, b.out.dtype), [is_hit])


@rule(aten.select_backward)
def _select_backward(b: Builder, grad: View, sizes: Any, dim: int, index: Index) -> Expr:
    at = axes(b.out.sizes)
    chosen = normalized_index(index, b.out.sizes[dim])
    return where(is_inside(at[dim] - chosen, 1), b.load(grad, replaced(at, dim)), 0)


@rule(aten.flip)
def _flip(b: Builder, x: View, dims: list[int]) -> Expr:
    flipped = {dim % max(x.ndim, 1) for dim in dims}
    at = [size - 1 - i if dim in flipped else i for dim, (i, size) in enumerate(zip(axes(b.out.sizes), x.sizes))]
    return b.load(x, at)


@rule(aten.roll)
def _roll(b: Builder, x: View, shifts: list[Index], dims: list[int]) -> Expr:
    require(x.ndim and less(0, x.layout.numel) and len(shifts) == max(len(dims), 1))
    at = list(axes(x.sizes))
    if not dims:
        flat = Layout.contiguous(x.sizes)
        return b.load(x, flat.coordinates(mod(flat.address(at) - shifts[0], flat.numel)))
    for shift, dim in zip(shifts, dims):
        at[dim] -= shift
    return b.load(x, [mod(coordinate, size) for coordinate, size in zip(at, x.sizes)])


def _padding(fold: Callable[[Index, Index], Index], *, is_bounded: bool) -> Rule:
    """A rule for padding that takes its border from the tensor. `fold` brings a coordinate into [0, last]."""

    def lower(b: Builder, x: View, padding: list[Index]) -> Expr:
        require(x.dtype != torch.bool and all(map(nonnegative, padding)) and less(0, x.layout.numel))
        at = list(axes(b.out.sizes))
        for dim, (before, after) in enumerate(zip(padding[::2], padding[1::2]), start=1):
            size = x.sizes[-dim]
            require(not is_bounded or (less(before, size) and less(after, size)))
            at[-dim] = within(fold(at[-dim] - before, size - 1), size)
        return b.load(x, at)

    return lower


rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(
    _padding(lambda place, last: minimum(maximum(place, -place), 2 * last - place), is_bounded=True)
)
rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(
    _padding(lambda place, last: minimum(maximum(place, 0), last), is_bounded=False)
)
