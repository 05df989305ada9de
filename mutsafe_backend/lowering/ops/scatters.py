"""Scatters: operators that write part of a tensor, at a view's elements or at positions that come from data."""

from collections.abc import Sequence
from typing import Any

import torch

from ...ir.arithmetic import ceildiv, less, maximum, minimum, nonnegative
from ...ir.expr import HALF_TYPES, TRUE, Combiner, Expr, const, position, where
from ...ir.index import Index
from ...ir.layout import Layout, axes
from ...ir.values import View
from ...runtime.intrinsics import BadIndexError
from ..builder import Builder, arithmetic_type, replaced
from ..table import aten, require, rule
from ..writes import destination_for, update
from .gathers import fits_within, indexed, indexed_shape, picked

_COMBINERS: dict[str | None, Combiner | None] = {None: None, "add": "add", "sum": "add", "multiply": "mul"}
_COMBINERS |= {"prod": "mul", "amin": "minimum", "amax": "maximum"}


def normalized_index(index: Index, size: Index) -> Index:
    """A position that may count from the end, counted from the start and clamped there."""
    if nonnegative(index):
        return index
    require(less(index, 0))
    return maximum(index + size, 0)


def sliced(layout: Layout, dim: int, start: Index, length: Index, step: Index = 1) -> Layout:
    stride = layout.strides[dim]
    return Layout(
        replaced(layout.sizes, dim, length),
        replaced(layout.strides, dim, stride * step),
        layout.offset + start * stride,
    )


def slice_region(layout: Layout, dim: int, start: Index | None, end: Index | None, step: Index) -> Layout:
    size = layout.sizes[dim]
    start = minimum(normalized_index(start or 0, size), size)
    end = size if end is None or end == torch.iinfo(torch.int64).max else minimum(normalized_index(end, size), size)
    require(less(0, step))
    return sliced(layout, dim, start, ceildiv(maximum(end - start, 0), step), step)


def select_region(layout: Layout, dim: int, index: Index) -> Layout:
    size = layout.sizes[dim]
    require(nonnegative(index + size) and less(index, size))
    offset = layout.offset + normalized_index(index, size) * layout.strides[dim]
    return Layout(replaced(layout.sizes, dim), replaced(layout.strides, dim), offset)


def diagonal_region(layout: Layout, offset: int, dim1: int, dim2: int) -> Layout:
    dims = (dim1 % len(layout.sizes), dim2 % len(layout.sizes))
    starts = (max(-offset, 0), max(offset, 0))
    length = maximum(minimum(*(layout.sizes[dim] - start for dim, start in zip(dims, starts))), 0)
    rest = [dim for dim in range(len(layout.sizes)) if dim not in dims]
    return Layout(
        (*(layout.sizes[dim] for dim in rest), length),
        (*(layout.strides[dim] for dim in rest), layout.strides[dims[0]] + layout.strides[dims[1]]),
        layout.offset + layout.strides[dims[0]] * starts[0] + layout.strides[dims[1]] * starts[1],
    )


def _put(
    b: Builder,
    x: View,
    at: Sequence[Index],
    coordinates: Sequence[Index],
    body: Expr,
    combiner: Combiner | None = None,
    mask: Expr = TRUE,
) -> View:
    if x.dtype == torch.bool and combiner:  # Only one of the two terms changes anything, whatever was there.
        sets = combiner in ("add", "maximum")
        body, combiner, mask = const(sets, torch.bool), None, mask & (body if sets else ~body)
    if b.emitter_for(b.device) == "triton":
        # Triton's writes race, and it has atomics for few types. C writes in order.
        require(not torch.are_deterministic_algorithms_enabled(), "a GPU's scatter kernel is not deterministic")
        require(not combiner or (combiner != "mul" and x.dtype.itemsize >= 4), "it has no atomic form")
    destination = destination_for(b, x, b.out)
    return update(b, destination, at, destination.layout.address(coordinates), body, mask=mask, combiner=combiner)


@rule(aten.index_put, aten._unsafe_index_put, fusible=False)
def _index_put(b: Builder, x: View, indices: list[View | None], values: View, accumulate: bool) -> View | Expr:
    require(values.dtype == x.dtype)
    *skipped, mask = indices
    if mask and mask.dtype == torch.bool and not any(skipped) and values.layout.numel == 1 and not accumulate:
        dims = slice(len(skipped), len(skipped) + mask.ndim)
        require(mask.sizes == x.sizes[dims])
        at = axes(b.out.sizes)
        return where(b.load(mask, at[dims]), b.load(values, [0] * values.ndim), b.load(x, at))
    sizes, shared = indexed_shape(x, indices)
    padded = [1] * values.ndim + sizes  # Values may have leading dimensions of size 1 to spare.
    require(all(size in (1, wanted) for size, wanted in zip(reversed(values.sizes), reversed(padded))))
    at = axes(sizes)
    element = b.load(values, (*[0] * values.ndim, *at))
    return _put(b, x, at, indexed(b, x, indices, at, shared), element, "add" if accumulate else None)


def _along(b: Builder, x: View, dim: int, index: View, error: type[Exception], wraps: bool = False) -> Any:
    """The loops over the slices of `x` that `index` picks along `dim`, and their coordinates in `x`."""
    require(x.ndim and index.ndim <= 1)
    at = axes(replaced(x.sizes, dim, index.layout.numel))
    return at, replaced(at, dim, b.lookup(b.load(index, [at[dim]]), x.sizes[dim], error, wraps=wraps))


def _slices(b: Builder, x: View, dim: int, index: View, source: View, at: Sequence[Index]) -> Expr:
    require(source.dtype == x.dtype and source.sizes == replaced(x.sizes, dim, index.layout.numel))
    return b.load(source, at)


def _require_full_precision(x: View) -> None:
    """Decline half precision, which eager may accumulate in float32, where a kernel would round after every term."""
    require(x.dtype not in HALF_TYPES, "eager may accumulate half precision in float32")


@rule(aten.index_copy, fusible=False)
def _index_copy(b: Builder, x: View, dim: int, index: View, source: View) -> View:
    require(index.dtype == torch.int64)
    at, coordinates = _along(b, x, dim, index, IndexError)
    return _put(b, x, at, coordinates, _slices(b, x, dim, index, source, at))


@rule(aten.index_add, fusible=False)
def _index_add(b: Builder, x: View, dim: int, index: View, source: View, *, alpha: Any) -> View:
    _require_full_precision(x)
    at, coordinates = _along(b, x, dim, index, BadIndexError)
    element = _slices(b, x, dim, index, source, at)
    if alpha != 1:
        require(x.dtype != torch.bool)
        element = element.to(arithmetic_type(x.dtype)) * b.load(alpha, (), x.dtype).to(arithmetic_type(x.dtype))
    return _put(b, x, at, coordinates, element, "add")


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, fusible=False)
def _index_fill(b: Builder, x: View, dim: int, index: View, value: Any) -> View:
    require(index.dtype == torch.int64)
    at, coordinates = _along(b, x, dim, index, IndexError, wraps=True)
    return _put(b, x, at, coordinates, b.load(value, (), x.dtype))


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, fusible=False)
def _scatter(b: Builder, x: View, dim: int, index: View, source: Any, reduce: str | None = None) -> View:
    require(x.ndim and fits_within(index, x, dim % x.ndim) and reduce in _COMBINERS)
    require(not isinstance(source, View) or (fits_within(index, source) and source.dtype == x.dtype))
    if _COMBINERS[reduce] in ("add", "mul"):
        _require_full_precision(x)
    at = axes(index.sizes)
    return _put(b, x, at, picked(b, x, dim, index, at), b.load(source, at, x.dtype), _COMBINERS[reduce])


@rule(aten.scatter_add, fusible=False)
def _scatter_add(b: Builder, x: View, dim: int, index: View, source: View) -> View:
    return _scatter(b, x, dim, index, source, "add")


@rule(aten.scatter_reduce.two, fusible=False)
def _scatter_reduce(b: Builder, x: View, dim: int, index: View, source: View, reduce: str, include_self: bool) -> View:
    require(include_self, "`include_self` is false")
    return _scatter(b, x, dim, index, source, reduce)


@rule(aten.embedding_dense_backward, fusible=False)
def _embedding_backward(b: Builder, grad: View, ids: View, rows: Index, padding: Index, by_frequency: bool) -> View:
    require(not by_frequency, "`scale_grad_by_freq` is set")
    at = axes(grad.sizes)
    row = b.load(ids, at[:-1], torch.int64)
    zeros = b.define(b.temporary(b.out.dtype, b.out.layout), const(0, b.out.dtype))
    counts = TRUE if less(padding, 0) else row.ne(position(padding))
    return _put(b, zeros, at, (b.lookup(row, rows, IndexError), at[-1]), b.load(grad, at), "add", counts)
