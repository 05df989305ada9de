"""The two ways to go along a row: all its columns in one block, or a loop over blocks of them."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import torch

from ...ir.arithmetic import mod
from ...ir.expr import Expr, Negative, Op, Reduce, Scan, ScanCombiner, apply, const, where
from ...ir.index import FloorDiv, Index, Var
from ...ir.loops import (
    PROGRAM,
    Accumulate,
    Active,
    Assign,
    Axis,
    Declare,
    Instruction,
    Kind,
    Local,
    Loop,
    Perform,
    Read,
    Schedule,
    assign,
    loop,
    replaced,
    transform,
    walk,
)
from ...ir.statements import Statement
from ..monoids import combine, fold, identities
from ..rewriting import each_loop
from .nest import COLS, Nest


def persist_columns(nest: Nest, schedule: Schedule) -> Schedule:
    """Holds the columns in one block, so that an element is loaded once whatever the number of passes."""
    (rows,), column = schedule.body, nest.column
    assert isinstance(rows, Loop) and column
    results: dict[Expr, Expr] = {}
    statements: list[Statement] = []
    for step in (each for each in walk(rows.body) if not isinstance(each, Loop)):
        (node,) = replaced([step], results)
        if isinstance(node, Accumulate):
            total = _prefix(node, column) if node.is_scan else _across(node, _masked(node, column), column)[0]
            # Eager's sums start from 0.0, so they are never -0.0.
            results[node.state[0]] = total + 0.0 if node.monoid == "add" and total.dtype.is_floating_point else total
        elif isinstance(node, Perform):
            statements += node.statements
    start = mod(PROGRAM, tiles_across(nest)) * COLS if nest.tiled else 0
    return replace(schedule, body=(nest.block(column, start, replace(rows, body=(Perform(tuple(statements)),))),))


def tiles_across(nest: Nest) -> Index:
    """How many programs share the columns of a row."""
    return FloorDiv(nest.length(nest.column) + COLS - 1, COLS) if nest.column and nest.tiled else 1


def loop_over_blocks(nest: Nest, compensated: bool, schedule: Schedule) -> Schedule:
    """Makes each pass a loop over blocks of columns. A reduction keeps its state by lane until that loop ends."""
    column = nest.column
    assert column
    first = Var("col_start", column.extent)

    def in_blocks(columns: Loop) -> list[Instruction]:
        before: list[Instruction] = []
        body: list[Instruction] = []
        after: list[Instruction] = []
        for node in columns.body:
            if isinstance(node, Accumulate) and node.is_scan:
                (running,), carry = node.state, Read(Local("carry", node.state[0].dtype, (nest.row,)), 0)
                before.append(Declare(carry.local, *identities(node)))
                body.append(Assign(node.state, combine(node.monoid, [carry], [_prefix(node, column)])))
                body.append(assign(carry, _last_lane(running, column, first)))
            elif isinstance(node, Accumulate):
                lanes = by_lane(node, column, nest.axes, compensated)
                before += lanes.declarations
                body.append(lanes.step)
                after.append(Assign(node.state, lanes.totals))
            else:
                body.append(node)
        blocks = loop(Kind.SEQUENTIAL, Axis(first, 0, nest.length(column), COLS), nest.block(column, first, *body))
        return [*before, blocks, *after]

    undeclared = transform(schedule.body, lambda node: [] if isinstance(node, Declare) else None)
    return each_loop(replace(schedule, body=undeclared), in_blocks, over=column)


class ByLane(NamedTuple):
    """A reduction that each lane of a block carries on by itself through a loop."""

    declarations: list[Declare]
    step: Instruction
    totals: tuple[Expr, ...]  # Across the lanes, after the loop.


def by_lane(step: Accumulate, along: Var, axes: tuple[Var, ...], compensated: bool) -> ByLane:
    """The per-lane form of a reduction.

    `compensated` makes a sum of floats carry its rounding errors, as Kahan's does.
    """
    state = tuple(Read(Local("lanes", part.dtype, axes), 0) for part in step.state)
    declarations = [Declare(part.local, initial) for part, initial in zip(state, identities(step))]
    terms, totals = _masked(step, along), _across(step, state, along)
    if not (compensated and step.monoid == "add" and terms[0].dtype.is_floating_point):
        return ByLane(declarations, replace(step, state=state, terms=terms), totals)
    (total,), error = state, Read(Local("error", terms[0].dtype, axes), 0)
    term = terms[0] - error
    # Once the sum is infinite, its error would be NaN.
    lost = where(apply("abs", total + term) < math.inf, total + term - total - term, 0.0)
    declarations.append(Declare(error.local, const(0, error.dtype)))
    return ByLane(declarations, Assign((total, error), (total + term, lost)), totals)


def _masked(step: Accumulate, along: Var) -> tuple[Expr, ...]:
    """The step's terms, which count for nothing beyond the end of the axis."""
    return where(Active(along), step.terms[0], identities(step)[0]), *step.terms[1:]


def _across(step: Accumulate, terms: tuple[Expr, ...], along: Var) -> tuple[Expr, ...]:
    return fold(step.monoid, terms, lambda combiner, lanes: Reduce(combiner, (along,), lanes))


def _prefix(step: Accumulate, along: Var) -> Expr:
    return Scan(cast(ScanCombiner, step.monoid), along, _masked(step, along)[0])


def _last_lane(block: Expr, column: Var, first: Var) -> Expr:
    """The block's last element, by a sum of integers that keeps every bit."""
    integer = torch.int64 if block.dtype.itemsize == 8 else torch.int32
    chosen = where(Negative(column - first - COLS + 1), 0, Op("bitcast", (block,), integer))
    return Op("bitcast", (Reduce("add", (column,), chosen),), block.dtype)
