"""Expanding means and sums of squared deviations into plain sums.

A mean is the corrected two-pass mean: a rough one, plus the average deviation from that. It is exact for equal
elements, which no single sum is, and neither an outlier nor a large offset costs it any digits. A third sum
takes the squares. All three run over one row in one kernel, so only the first reads it from memory.

A row that is too long for that is cut into chunks. One kernel takes the moments of each chunk, and a second
merges them by the formula of Chan, Golub and LeVeque.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ..ir.expr import TRUE, Expr, Moment, Reduce, apply, position, where
from ..ir.index import Index, Var, estimator
from ..ir.layout import Layout, iterations, loops_of, sorted_loops
from ..ir.program import Node, Program
from ..ir.statements import Define
from ..ir.values import Value
from ..machine import Machine, Machines
from .loops import Chunks, loop_order

_COLUMN_CHUNK = 256  # Rows that stay in registers or the cache, for a line of adjacent columns.
_NARROW_GROUP = 128  # Fewer adjacent elements than this are not worth a loop of their own.

# Gives an expression a value of its own, laid out along these loops, and returns the load of that value.
_Store = Callable[[Expr, Sequence[Var]], Expr]


def expand_moments(program: Program, machines: Machines) -> Program:
    nodes: list[Node] = []
    defined: dict[tuple[Expr, tuple[Var, ...], torch.device], Define] = {}  # The moments of a row share their sums.

    def store(user: Define, body: Expr, loops: Sequence[Var]) -> Expr:
        key = body, tuple(loops), user.result.device
        if key not in defined:
            layout = Layout.over(loops)
            value = Value(f"{user.result}.sum{len(defined)}", body.dtype, user.result.device, layout)
            defined[key] = replace(user, result=value, loops=tuple(loops), address=layout.address(loops), body=body)
            nodes.append(defined[key])
        return defined[key].element

    for node in program.nodes:
        if isinstance(node, Define) and isinstance(node.body, Moment):
            body = _as_sums(node, node.body, machines(node.result.device), functools.partial(store, node))
            nodes.append(replace(node, body=body))
        else:
            nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def _as_sums(node: Define, moment: Moment, machine: Machine, store: _Store) -> Expr:
    order = loop_order(node)
    kept, over = ([var for var in order if var in loops] for loops in (node.loops, moment.over))
    row = _Row(moment.body, kept, over, iterations(over), store, estimator(iterations(order)))
    chunk = _chunk_of(row, order, machine)
    if chunk is None:
        return row.mean(moment.dtype) if moment.kind == "mean" else row.sum(row.squared_deviation)
    # Rounded to float32, the means of the chunks would lose the spread between them.
    means = store(chunk.mean(torch.float64), chunk.kept)
    merged = replace(row, element=means, over=[var for var in chunk.kept if var not in kept], weight=chunk.count)
    if moment.kind == "mean":
        return merged.mean(means.dtype).to(moment.dtype)
    within_chunk = store(chunk.sum(chunk.squared_deviation), chunk.kept).to(means.dtype)
    return store(merged.sum(within_chunk + merged.squared_deviation), kept).to(moment.dtype)


def _chunk_of(row: _Row, order: list[Var], machine: Machine) -> _Row | None:
    """A piece of the row that stays at hand for three passes, or None if the whole row does."""
    length, innermost = row.typical(row.count), order[-1]
    if innermost in row.kept:
        return row.chunk(min(_COLUMN_CHUNK, length // 2)) if length >= machine.tall_column else None
    if len(order) > 2 and order[-2] in row.kept and row.typical(innermost.extent) < _NARROW_GROUP:
        # Each channel of a channels-last group is a column of its own, which lies beside those of the other groups.
        column = replace(row, kept=[*row.kept, innermost], over=row.over[:-1], count=iterations(row.over[:-1]))
        if chunk := _chunk_of(column, order, machine):
            return replace(chunk, kept=[*(var for var in chunk.kept if var not in order[-2:]), *order[-2:]])
    # Chunks cost a norm a second read from memory, so the many rows of a layer norm are left to the cache for longer.
    are_many_rows = len(row.over) == 1 and row.typical(iterations(row.kept)) >= machine.busy_rows
    return row.chunk(machine.chunk) if length > (machine.long_row if are_many_rows else machine.held_row) else None


@dataclass(frozen=True)
class _Row:
    """A row of `count` numbers. Each iteration of `over` where `exists` holds counts as `weight` times `element`."""

    element: Expr
    kept: Sequence[Var]
    over: Sequence[Var]  # Outermost first.
    count: Index
    store: _Store
    typical: Callable[[Index], int]
    weight: Index = 1
    exists: Expr = TRUE

    def chunk(self, length: int) -> _Row:
        """A piece of at most `length` elements, with the loops over such pieces among those that are kept."""
        outer, inner = list(self.over), list[Var]()
        while self.typical(iterations([outer[-1], *inner])) <= length:
            inner.insert(0, outer.pop())
        cut = Chunks(outer.pop(), length // self.typical(iterations(inner)))
        kept, over = loops_of([*self.kept, *outer, cut.number]), loops_of([cut.within, *inner])
        count = cut.length * iterations(inner)
        return replace(self, element=cut.element(self.element), kept=kept, over=over, count=count, exists=cut.exists)

    def sum(self, term: Expr) -> Expr:
        term = where(self.exists, term, 0)
        return Reduce("add", sorted_loops(self.over), term) if self.over else term

    def mean(self, dtype: torch.dtype) -> Expr:
        corrected = self._centre.to(dtype) + self._correction.to(dtype)
        return where(apply("abs", self._correction) < math.inf, corrected, self._rough_mean.to(dtype))

    @property
    def squared_deviation(self) -> Expr:
        deviation = self.element - self._centre - self._correction
        return deviation * deviation * self._number(self.weight)

    @property
    def _rough_mean(self) -> Expr:
        """A first estimate of the mean.

        Elements are scaled first, as their sum may overflow where the mean does not.
        """
        share = self._number(self.weight) / self._number(self.count)
        return self.store(self.sum(self.element * share), self.kept)

    @property
    def _centre(self) -> Expr:
        """The rough mean, clamped to finite numbers, since rounding can carry that of the largest ones to infinity."""
        largest = torch.finfo(self.element.dtype).max
        return apply("minimum", apply("maximum", self._rough_mean, -largest), largest)

    @property
    def _correction(self) -> Expr:
        total = self.store(self.sum((self.element - self._centre) * self._number(self.weight)), self.kept)
        return total / self._number(self.count)

    def _number(self, index: Index) -> Expr:
        return position(index).to(self.element.dtype)
