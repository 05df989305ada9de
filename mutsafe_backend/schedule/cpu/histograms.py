"""Scatters into private grids: a vector loop gathers and computes a block of terms, and a scalar loop adds them in."""

from dataclasses import replace

from ...ir.expr import Const, Expr
from ...ir.loops import Assign, Declare, Kind, Local, Loop, Perform, Read, Schedule, loop, replaced
from ...ir.statements import roots_of
from ..rewriting import each_loop, strip_mined

_BLOCK = 256


def stage_terms(schedule: Schedule) -> Schedule:
    """Splits the loop over a run's rows into one that is free of conflicts, and one that only accumulates."""

    def staged(nest: Loop) -> list[Loop] | None:
        (rows,), (*binds, perform) = nest.axes, nest.body
        if not isinstance(perform, Perform):
            return None
        scatters = tuple(statement for statement in perform.statements if statement.scatters)
        others = Perform(tuple(statement for statement in perform.statements if not statement.scatters))
        blocks, block = strip_mined(rows, "first", _BLOCK)
        terms = dict.fromkeys(root for root in roots_of(scatters) if not isinstance(root, Const))
        slots = [
            Read(Local(f"terms{n}", term.dtype, size=_BLOCK), rows.var - blocks.var) for n, term in enumerate(terms)
        ]
        places = dict[Expr, Expr](zip(terms, slots))
        compute = loop(Kind.PARALLEL, block, *binds, Assign(tuple(slots), tuple(terms)), others)
        accumulate = loop(Kind.SEQUENTIAL, block, *binds, *replaced([Perform(scatters)], places))
        body = (*(Declare(slot.local) for slot in slots), compute, accumulate)
        return [replace(nest, axes=(blocks,), body=body)]

    return each_loop(schedule, staged, Kind.SEQUENTIAL)
