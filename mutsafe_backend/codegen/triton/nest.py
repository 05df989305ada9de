"""A kernel's loops, folded onto the one or two axes of a Triton block."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ...ir.arithmetic import floordiv, mod
from ...ir.expr import TRUE, Load, Reduce
from ...ir.index import Index, Symbol, Var, hint, stride_along
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from ...ir.statements import Statement, Update
from ...ir.traversal import Rewriter, lookups_in
from ...ir.values import Value

_WIDE_ROW = 64  # Elements that make a row worth an axis of its own.


@dataclass(frozen=True)
class Access:
    """A load or a store."""

    value: Value
    address: Index
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Nest:
    """`kernel` has one loop of rows and at most one of columns.

    A program takes a block of rows or, if there are partials, a run of them. It takes all their
    columns, unless the nest is `tiled`: then the columns are divided among programs too.
    """

    kernel: Kernel
    tiled: bool
    # The loops along which some load or store steps through adjacent elements.
    contiguous_rows: bool
    contiguous_columns: bool
    # Where its stores begin, if they fill a piece of a tensor. As arguments, these let all pieces share a text.
    offsets: Mapping[Symbol, int]

    @property
    def row(self) -> Var:
        return self.kernel.parallel_axes[0]

    @property
    def column(self) -> Var | None:
        return self.kernel.reduction_axes[0] if self.kernel.reduction_axes else None

    @property
    def axes(self) -> tuple[Var, ...]:
        return (*self.kernel.parallel_axes, *self.kernel.reduction_axes)

    @property
    def is_flat(self) -> bool:
        """Whether it is pointwise, on one axis."""
        return not self.column and not self.run

    @functools.cached_property
    def run(self) -> int | None:
        return next((partial.run for partial in self.kernel.partials), None)

    @functools.cached_property
    def streams(self) -> list[Load]:
        """The loads that move along every axis, and need nothing but their position."""
        return [load for load in self.kernel.loads if load.loops == set(self.axes) and load.children == (TRUE,)]


def fold(kernel: Kernel) -> Nest:
    if _reduces(kernel) or kernel.partials:
        rows, columns = kernel.parallel_axes, kernel.reduction_axes
        # Whatever is done once for a row must be done by the one program that reads all of that row.
        by_element = all(set(statement.loops) & set(columns) for statement in kernel.statements)
        tiled = by_element and not _reduces(kernel)
    else:
        split = _tile_boundary(kernel)
        rows, columns = kernel.parallel_axes[:split], kernel.parallel_axes[split:]
        tiled = bool(columns)
    row, column = Var("row", iterations(rows)), Var("col", iterations(columns))
    rewriter = Rewriter(_digits(row, rows) | _digits(column, columns))
    offsets: dict[Symbol, int] = {}
    folded = replace(
        kernel,
        parallel_axes=(row,),
        reduction_axes=(column,) if columns or _reduces(kernel) else (),
        statements=tuple(_with_named_offset(each.rewritten(rewriter), row, offsets) for each in kernel.statements),
    )
    steps = _unit_steps(kernel)
    return Nest(folded, tiled, any(steps[var] for var in rows), any(steps[var] for var in columns), offsets)


def _with_named_offset(statement: Statement, row: Var, offsets: dict[Symbol, int]) -> Statement:
    if not isinstance(statement, Update) or statement.result.layout.numel == row.extent:
        return statement
    along = 0 if row.extent == 1 else row
    if not isinstance(offset := statement.address - along, int):
        return statement
    symbol = Symbol(f"offset{len(offsets)}", 0, 0)
    offsets[symbol] = offset
    return replace(statement, address=symbol + along)


def accesses(kernel: Kernel) -> list[Access]:
    loads = [Access(node.value, node.address, node.dtype) for node in kernel.nodes if isinstance(node, Load)]
    return loads + [Access(store.result, store.address, store.body.dtype) for store in kernel.stores]


def has_ordered_stores(kernel: Kernel) -> bool:
    """Whether iterations may overwrite each other, so that on a CPU their order shows."""
    return any(isinstance(s, Update) and not s.combiner and lookups_in(s.address) for s in kernel.statements)


def _reduces(kernel: Kernel) -> bool:
    return any(isinstance(node, Reduce) for node in kernel.nodes)


def _tile_boundary(kernel: Kernel) -> int:
    """How many of a pointwise kernel's loops go on the first axis. The rest, if any, go on a second."""
    loops = kernel.parallel_axes
    if len(loops) < 2 or has_ordered_stores(kernel):
        return len(loops)
    steps = _unit_steps(kernel)
    transposed = max(loops[:-1], key=lambda var: steps[var])
    if steps[transposed]:
        return loops.index(transposed) + 1
    # A second axis saves a division for each element, if it can be cut into blocks with little waste.
    width = loops[-1].extent
    is_wide = width % _WIDE_ROW == 0 if isinstance(width, int) else hint(width) >= _WIDE_ROW
    return len(loops) - is_wide


def _unit_steps(kernel: Kernel) -> Counter[Var]:
    """How many accesses are contiguous along each loop. Those that an inner loop repeats come from the cache."""
    loops = (*kernel.parallel_axes, *kernel.reduction_axes)
    steps: Counter[Var] = Counter()
    for access in accesses(kernel):
        strides = {var: stride_along(access.address, var) for var in loops}
        if loops and strides[loops[-1]] != 0:
            steps.update([var for var in loops if strides[var] == 1][-1:])
    return steps


def _digits(flat: Var, loops: Sequence[Var]) -> dict[Var, Index]:
    """Each of `loops` in terms of `flat`, which counts their iterations."""
    if flat.extent == 0:
        return dict.fromkeys(loops, flat)
    digits: dict[Var, Index] = {}
    for depth, var in enumerate(loops):
        quotient = floordiv(flat, iterations(loops[depth + 1 :]))
        digits[var] = mod(quotient, var.extent) if depth else quotient
    return digits
