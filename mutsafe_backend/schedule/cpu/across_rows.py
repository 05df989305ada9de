"""Reductions and scans whose rows are neighbours in memory, or very short: each vector lane takes a row of its own."""

import itertools
from dataclasses import replace

from ...ir.arithmetic import floordiv, less, maximum
from ...ir.expr import Expr, Load
from ...ir.index import Var, stride_along
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from ...ir.loops import (
    Accumulate,
    Axis,
    Declare,
    Instruction,
    Kind,
    Let,
    Local,
    Loop,
    Read,
    Schedule,
    assign,
    loop,
    replaced,
)
from ..hoisting import invariant_parts
from ..rewriting import each_loop, strip_mined
from .sums import GROUP, add_group, are_cheap_sums, relocated

_TILE, _SHORT_ROW = 128, 8


def suits_lanes(kernel: Kernel) -> bool:
    if kernel.partials or not kernel.parallel_axes:
        return False
    innermost = (kernel.parallel_axes[-1], kernel.reduction_axes[-1])
    full = [load for load in kernel.loads if load.loops.issuperset(innermost)]
    across, along = (sum(stride_along(load.address, var) in (1, -1) for load in full) for var in innermost)
    # Between all pairs of two sets of points, lanes of rows need each point of the other set only once.
    is_pairwise = not full and any(stride_along(load.address, innermost[1]) not in (0, 1, -1) for load in kernel.loads)
    is_pairwise &= kernel.typical(innermost[0].extent) >= _TILE
    return across > along or is_pairwise or less(iterations(kernel.reduction_axes), _SHORT_ROW)


def vectorize_across_rows(schedule: Schedule) -> Schedule:
    """Tiles the rows, and makes the loop over a tile the innermost. What belongs to a row becomes an array."""
    return each_loop(schedule, _across, over=schedule.kernel.parallel_axes[-1])


def _across(nest: Loop) -> list[Loop]:
    *outer, rows = nest.axes
    tiles, lanes = strip_mined(rows, "tile", _TILE)
    numbers = itertools.count()

    def slot(like: Local) -> Read:
        return Read(Local(like.name, like.dtype, like.axes, _TILE), rows.var - lanes.start)

    state = {node.local: slot(node.local) for node in nest.body if isinstance(node, Declare)}
    starts = [assign(state[n.local], n.initial) for n in nest.body if isinstance(n, Declare) and n.initial]
    body: list[Instruction] = [*(Declare(each.local) for each in state.values()), loop(Kind.VECTOR, lanes, *starts)]
    precomputed: dict[Expr, Expr] = {}
    for node in relocated((node for node in nest.body if not isinstance(node, Declare)), state):
        (node,) = replaced([node], precomputed)
        if not isinstance(node, Loop):
            body.append(loop(Kind.VECTOR, lanes, node))
            continue
        # What is the same in all columns cannot be hoisted past the lanes, but it can be kept for each.
        parts = (e for e in invariant_parts(node, set()) if rows.var in e.loops and not _is_at_hand(e, rows.var))
        if fresh := {part: slot(Local(f"lanes{next(numbers)}", part.dtype)) for part in parts}:
            body += [Declare(each.local) for each in fresh.values()]
            body.append(loop(Kind.VECTOR, lanes, *(assign(each, part) for part, each in fresh.items())))
            precomputed |= fresh
        body.append(replace(node, body=(loop(Kind.VECTOR, lanes, *replaced(node.body, dict(fresh.items()))),)))
    return [loop(Kind.PARALLEL, [*outer, tiles], *body)]


def _is_at_hand(expr: Expr, lane: Var) -> bool:
    return isinstance(expr, Read) or (isinstance(expr, Load) and stride_along(expr.address, lane) == 1)


def unroll_and_jam(schedule: Schedule) -> Schedule:
    """Unrolls a loop of cheap sums into the vector loop inside it, so that each total is stored once for a group."""
    return each_loop(schedule, _jammed, Kind.REDUCING)


def _jammed(nest: Loop) -> list[Loop] | None:
    (columns,), lanes = nest.axes, nest.body[-1]
    is_alone = all(isinstance(node, Let) for node in nest.body[:-1])
    if not (is_alone and isinstance(lanes, Loop) and lanes.kind is Kind.VECTOR):
        return None
    steps = [node for node in lanes.body if isinstance(node, Accumulate)]
    length = columns.stop - columns.start
    if less(length, 2 * GROUP) or not are_cheap_sums(steps, [columns.var]):
        return None
    group, rest = Var("group", columns.var.extent), columns.start + floordiv(maximum(length, 0), GROUP) * GROUP
    additions, sums = add_group([step.terms[0] for step in steps], Axis(columns.var, group, group + GROUP))
    jammed = replace(lanes, body=(*additions, *(replace(step, terms=(total,)) for step, total in zip(steps, sums))))
    tail = [replace(nest, axes=(replace(columns, start=rest),))] if rest != columns.stop else []
    return [loop(Kind.REDUCING, Axis(group, columns.start, rest, GROUP), jammed), *tail]
