"""Gathers: operators that read at positions which come from data."""

from collections.abc import Sequence

import torch

from ...ir.arithmetic import nonnegative
from ...ir.expr import Expr
from ...ir.index import Index
from ...ir.layout import axes
from ...ir.values import View
from ...runtime.intrinsics import BadIndexError
from ..builder import Builder, replaced
from ..table import aten, require, rule


def indexed_shape(x: View, indices: Sequence[View | None]) -> tuple[list[Index], slice]:
    """The sizes of `x[indices]`, and which of them are the index tensors' broadcast sizes."""
    tensors = [index for index in indices if index]
    are_integers = all(index.dtype in (torch.int32, torch.int64) for index in tensors)
    require(tensors and are_integers, "a mask picks a number of elements that depends on data")
    shared: list[Index] = [1] * max(index.ndim for index in tensors)
    for index in tensors:
        for dim in range(-index.ndim, 0):
            require(1 in (shared[dim], index.sizes[dim]) or shared[dim] == index.sizes[dim])
            shared[dim] = index.sizes[dim] if shared[dim] == 1 else shared[dim]
    dims = [dim for dim, index in enumerate(indices) if index]
    rest = [size for dim, size in enumerate(x.sizes) if dim not in dims]
    # As in NumPy, adjacent indexed dimensions are replaced where they are, and others at the front.
    first = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    return [*rest[:first], *shared, *rest[first:]], slice(first, first + len(shared))


def indexed(b: Builder, x: View, indices: Sequence[View | None], at: Sequence[Index], shared: slice) -> list[Index]:
    """The coordinates in `x` of the element of `x[indices]` at `at`."""
    rest = iter((*at[: shared.start], *at[shared.stop :]))
    return [
        b.lookup(b.load(index, at[shared]), size, IndexError, wraps=True) if index else next(rest)
        for index, size in zip([*indices, *[None] * x.ndim], x.sizes)
    ]


def fits_within(index: View, x: View, but_for: int | None = None) -> bool:
    """Whether `index` is nowhere larger than `x`, as gather and scatter demand."""
    sizes = enumerate(zip(index.sizes, x.sizes))
    return index.ndim == x.ndim > 0 and all(dim == but_for or nonnegative(most - size) for dim, (size, most) in sizes)


def picked(b: Builder, x: View, dim: int, index: View, at: Sequence[Index]) -> tuple[Index, ...]:
    """The coordinates in `x` that gather reads, and scatter writes, for the element of `index` at `at`."""
    return replaced(at, dim, b.lookup(b.load(index, at), x.sizes[dim], RuntimeError))


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(b: Builder, x: View, indices: list[View | None]) -> Expr:
    return b.load(x, indexed(b, x, indices, axes(b.out.sizes), indexed_shape(x, indices)[1]))


@rule(aten.index_select)
def _index_select(b: Builder, x: View, dim: int, index: View) -> Expr:
    require(x.ndim)
    at = axes(b.out.sizes)
    return b.load(x, replaced(at, dim, b.lookup(b.load(index, [at[dim]]), x.sizes[dim], BadIndexError)))


@rule(aten.gather)
def _gather(b: Builder, x: View, dim: int, index: View, *, sparse_grad: bool) -> Expr:
    require(x.ndim and fits_within(index, x, dim % x.ndim))
    return b.load(x, picked(b, x, dim, index, axes(b.out.sizes)))


@rule(aten.embedding)
def _embedding(b: Builder, table: View, ids: View, *training_options: object) -> Expr:
    *at, feature = axes(b.out.sizes)
    return b.load(table, (b.lookup(b.load(ids, at), table.sizes[0], IndexError), feature))
