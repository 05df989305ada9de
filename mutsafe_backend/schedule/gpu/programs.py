"""Dividing a kernel's rows among programs."""

import math
from dataclasses import replace

from ...ir.arithmetic import floordiv, minimum
from ...ir.expr import Load, Reduce, below, identity, where
from ...ir.index import Symbol, Var
from ...ir.loops import (
    PROGRAM,
    Accumulate,
    Active,
    Axis,
    Barrier,
    Bind,
    Block,
    Declare,
    If,
    Instruction,
    Kind,
    Let,
    Local,
    Loop,
    Perform,
    Read,
    Schedule,
    loop,
    transform,
)
from ...ir.statements import Define, Partial, Statement
from ..monoids import combine
from ..rewriting import each_loop
from .columns import by_lane, tiles_across
from .nest import ROWS, Nest
from .strategy import SHORT_LOOP

_BEGIN, _END = Symbol("begin", 0, 0), Symbol("end", 0, 1)  # Of a program's run of rows.


def row_start(nest: Nest) -> Var:
    """The first row of a block, where that is a variable: in the loop over a run, or in a tile of a matrix."""
    return Var("row_start", nest.row.extent)


def split_programs(nest: Nest, schedule: Schedule) -> Schedule:
    """Gives each program a block of rows or, if there are partials, a run of them to loop over."""
    number = floordiv(PROGRAM, tiles_across(nest))

    def split(rows: Loop) -> list[Instruction]:
        if not nest.run:
            return [nest.block(nest.row, number * ROWS, *rows.body)]
        block = nest.block(nest.row, row_start(nest), *rows.body)
        block = replace(block, stop=_END, multiple_of=block.multiple_of and math.gcd(block.multiple_of, nest.run))
        return [
            Bind(_BEGIN, number * nest.run),
            Bind(_END, minimum(_BEGIN + nest.run, nest.length(nest.row))),
            loop(Kind.SEQUENTIAL, Axis(row_start(nest), _BEGIN, _END, ROWS), block),
        ]

    return each_loop(schedule, split, over=nest.row)


def unmask_full_blocks(nest: Nest, schedule: Schedule) -> Schedule:
    """Leaves a mask to the last program alone, since a mask at an odd length forbids wide accesses."""
    (block,) = schedule.body
    assert isinstance(block, Block)
    is_full = below(PROGRAM, floordiv(nest.length(nest.row), ROWS))
    full = replace(block, stop=block.start + ROWS)
    return replace(schedule, body=(If(is_full, body=(full,)), If(~is_full, body=(block,))))


def accumulate_partials(nest: Nest, is_persistent: bool, schedule: Schedule) -> Schedule:
    """Keeps partial results in registers through a program's run of rows, and stores them after it.

    A program that loops over its columns has no registers for theirs, so those stay in the result.
    """
    declarations: list[Declare] = []
    stores: list[Statement] = []

    def accumulated(partial: Partial) -> list[Instruction]:
        address = partial.address + floordiv(PROGRAM, tiles_across(nest)) * partial.result.layout.strides[0]
        store = Define(
            result=partial.result, address=address, loops=partial.loops[1:], body=partial.body, origins=partial.origins
        )
        if store.loops and not is_persistent:
            return _in_memory(partial, store, nest)
        step = Accumulate(partial.combiner, (Read(Local("partial", partial.body.dtype), 0),), (partial.body,))
        lanes = by_lane(step, nest.row, partial.loops, compensated=(nest.run or 0) > SHORT_LOOP)
        declarations.extend(lanes.declarations)
        stores.append(replace(store, body=lanes.totals[0]))
        return [lanes.step]

    def performed(node: Instruction) -> list[Instruction] | None:
        if not isinstance(node, Perform):
            return None
        steps = [step for each in node.statements if isinstance(each, Partial) for step in accumulated(each)]
        return [*steps, Perform(tuple(each for each in node.statements if not isinstance(each, Partial)))]

    schedule = replace(schedule, body=transform(schedule.body, performed))
    return each_loop(schedule, lambda run: [*declarations, run, Perform(tuple(stores))], over=row_start(nest))


def _in_memory(partial: Partial, store: Define, nest: Nest) -> list[Instruction]:
    neutral, has_begun = identity(partial.combiner, partial.body.dtype), below(_BEGIN, row_start(nest))
    earlier = where(has_begun, Load(store.result, store.address, has_begun, neutral.dtype), neutral)
    block = Reduce(partial.combiner, (nest.row,), where(Active(nest.row), partial.body, neutral))
    (total,) = combine(partial.combiner, [earlier], [block])
    return [Let((total,)), Barrier(), Perform((replace(store, body=total),)), Barrier()]
