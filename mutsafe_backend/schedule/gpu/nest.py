"""A kernel's loops, folded onto the one or two axes of a GPU program's block."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import torch

from ...ir.expr import TRUE, Load, Reduce, Scan
from ...ir.index import Index, Symbol, Var, hint, stride_along
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from ...ir.loops import Block, Instruction
from ...ir.statements import Roles, Store, Update
from ...ir.traversal import Rewriter, lookups_in
from ...ir.values import Value
from ..plain import with_forward_scans
from ..rewriting import digits, loops_in

ROWS, COLS = Symbol("ROWS", 1, 1), Symbol("COLS", 1, 1)  # The sides of a block, fixed when a kernel is compiled.
_WIDE_ROW = 64  # Elements that make a row worth an axis of its own.


@dataclass(frozen=True)
class Access:
    """A load or a store."""

    value: Value
    address: Index
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Nest:
    """A kernel with one parallel axis, the row, and at most one other, the column.

    A program takes a block of rows or, if there are partials, a run of them. It takes all their
    columns, unless the nest is `tiled`: then the columns are divided among programs too.
    """

    kernel: Kernel
    tiled: bool
    # The loops along which some load or store steps through adjacent elements.
    contiguous_rows: bool
    contiguous_columns: bool

    @property
    def row(self) -> Var:
        return self.kernel.parallel_axes[0]

    @property
    def column(self) -> Var | None:
        return self.kernel.reduction_axes[0] if self.kernel.reduction_axes else None

    @property
    def axes(self) -> tuple[Var, ...]:
        return self.kernel.axes

    @property
    def is_flat(self) -> bool:
        """Whether it is pointwise, on one axis."""
        return not self.column and not self.run

    @functools.cached_property
    def run(self) -> int | None:
        run = next((partial.run for partial in self.kernel.partials), None)
        assert run is None or isinstance(run, int)  # Only a CPU's runs are sized for each call.
        return run

    @functools.cached_property
    def streams(self) -> list[Load]:
        """The loads that move along every axis, and need nothing but their position."""
        return [load for load in self.kernel.loads if load.loops == set(self.axes) and load.children == (TRUE,)]

    @functools.cached_property
    def lengths(self) -> dict[Var, Symbol]:
        """The axes whose lengths are arguments. That lets one flat kernel serve tensors of every size."""
        named = (axis for axis in self.axes if self.is_flat or not isinstance(axis.extent, int))
        return {axis: Symbol(f"{axis}s", 0, hint(axis.extent)) for axis in named}

    def length(self, axis: Var) -> Index:
        return self.lengths.get(axis, axis.extent)

    @property
    def hidden_extents(self) -> list[Index]:
        """The extents of any loops but the row and the column."""
        return [var.extent for var in self.kernel.axes if var not in self.axes]

    def width(self, axis: Var) -> Symbol:
        return ROWS if axis is self.row else COLS

    def block(self, axis: Var, start: Index, *body: Instruction) -> Block:
        """A block of `axis` from `start`, which is a multiple of its width."""
        return block(axis, start, self.length(axis), self.width(axis), 0 if axis is self.row else 1, *body)


class MatrixNest(Nest):
    """A nest of products or of attention, whose programs multiply blocks.

    Its parallel axes are a batch of matrices, their rows and, but for a reduction of scores, their columns. Each
    program takes a tile of one matrix, and loops over the reduction axes.
    """

    @property
    def batch(self) -> Var:
        return self.kernel.parallel_axes[0]

    @property
    def row(self) -> Var:
        return self.kernel.parallel_axes[1]

    @property
    def column(self) -> Var | None:
        return next(iter(self.kernel.parallel_axes[2:]), None)

    @property
    def axes(self) -> tuple[Var, ...]:
        return self.kernel.parallel_axes[1:]

    @property
    def is_flat(self) -> bool:
        return False


def block(var: Var, start: Index, stop: Index, width: Symbol | int, side: Literal[0, 1], *body: Instruction) -> Block:
    return Block(var, start, stop, width, side, stop if isinstance(stop, int) else 0, body=body)


def fold_axes(kernel: Kernel) -> Nest:
    if matrices := _as_matrices(kernel):
        return matrices
    spans_rows = any(isinstance(node, Reduce | Scan) for node in kernel.nodes)
    if spans_rows or kernel.partials:
        rows, columns = kernel.parallel_axes, kernel.reduction_axes
        # Whatever is done once for a row must be done by the one program that reads all of that row.
        tiled = not spans_rows and all(set(statement.loops) & set(columns) for statement in kernel.statements)
    else:
        split = _tile_boundary(kernel)
        rows, columns = kernel.parallel_axes[:split], kernel.parallel_axes[split:]
        tiled = bool(columns)
    row, column = Var("row", iterations(rows)), Var("col", iterations(columns))
    statements = with_forward_scans(kernel).rewritten(Rewriter(digits(row, rows) | digits(column, columns))).statements
    folded = replace(
        kernel,
        parallel_axes=(row,),
        reduction_axes=(column,) if columns or spans_rows else (),
        statements=tuple(
            replace(s, loops=(row, column) if column in s.loops else (row,)) if isinstance(s, Store) else s
            for s in statements
        ),
    )
    steps = _unit_steps(kernel)
    return Nest(folded, tiled, any(steps[var] for var in rows), any(steps[var] for var in columns))


def _as_matrices(kernel: Kernel) -> MatrixNest | None:
    """None but for attention and for products with several rows. One row is best taken as a plain reduction."""
    folding: dict[Var, Index] = {}
    if kernel.statements[0].attends:
        _, batch, query, _, feature = Roles.of(kernel.statements[0])
        rows, columns, summed = [query], [feature] if feature else [], kernel.reduction_axes
    elif factors := kernel.factors:
        small, large = map(loops_in, factors)
        rows = [var for var in kernel.parallel_axes if var not in large]
        columns = [var for var in kernel.parallel_axes if var in large - small]
        batch = tuple(var for var in kernel.parallel_axes if var in large & small)
        if not rows or not columns:
            return None
        summed = (Var("term", iterations(kernel.reduction_axes)),)
        folding = digits(summed[0], kernel.reduction_axes)
    else:
        return None
    nests = {"batch": batch, "row": rows, **({"col": columns} if columns else {})}
    axes = tuple(Var(name, iterations(loops)) for name, loops in nests.items())
    for var, loops in zip(axes, nests.values()):
        folding |= digits(var, loops)
    statements = tuple(replace(each, loops=axes) for each in kernel.rewritten(Rewriter(folding)).statements)
    folded = replace(kernel, parallel_axes=axes, reduction_axes=summed, statements=statements)
    # Folding simplifies, which may leave a product with one factor.
    return MatrixNest(folded, True, False, True) if statements[0].attends or folded.factors else None


def accesses(kernel: Kernel) -> list[Access]:
    loads = [Access(node.value, node.address, node.dtype) for node in kernel.loads]
    return loads + [Access(store.result, store.address, store.body.dtype) for store in kernel.stores]


def has_ordered_stores(kernel: Kernel) -> bool:
    """Whether iterations may overwrite each other, so that on a CPU their order shows."""
    return any(isinstance(s, Update) and not s.combiner and lookups_in(s.address) for s in kernel.statements)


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
    loops = kernel.axes
    steps: Counter[Var] = Counter()
    for access in accesses(kernel):
        strides = {var: stride_along(access.address, var) for var in loops}
        if loops and strides[loops[-1]] != 0:
            steps.update([var for var in loops if strides[var] == 1][-1:])
    return steps
