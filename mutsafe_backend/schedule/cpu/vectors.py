"""Vector loops, and cutting them so that they need no masks."""

from dataclasses import replace

from ...ir.arithmetic import maximum, minimum, nonnegative
from ...ir.expr import FALSE, TRUE, Expr, Negative
from ...ir.index import Index, leaves_of, stride_along
from ...ir.loops import Axis, Kind, Loop, Schedule, loop, replaced, roots_in, walk
from ...ir.traversal import lookups_in, postorder
from ..hoisting import bound_in
from ..rewriting import each_loop

_MOST_SEGMENTS = 4


def vectorize(schedule: Schedule) -> Schedule:
    """Runs each innermost loop that is parallel in vector lanes."""

    def vectorized(nest: Loop) -> list[Loop] | None:
        if any(isinstance(node, Loop) and node.axes for node in walk(nest.body)):
            return None
        return [loop(Kind.PARALLEL, nest.axes[:-1], loop(Kind.VECTOR, nest.axes[-1], *nest.body))]

    return each_loop(schedule, vectorized, Kind.PARALLEL)


def peel_position_tests(schedule: Schedule) -> Schedule:
    """Cuts a vector loop, or a reducing loop around one, where a test of its position flips.

    It comes after hoisting, because a load that has lost its mask must not leave a segment that may be empty.
    """
    has_tests = any(isinstance(node, Negative) for node in schedule.kernel.nodes)
    return each_loop(schedule, _segments, Kind.VECTOR, Kind.REDUCING) if has_tests else schedule


def _segments(nest: Loop) -> list[Loop] | None:
    if any(isinstance(node, Loop) and node.kind is Kind.REDUCING for node in nest.body):
        return None
    (axis,), inner = nest.axes, bound_in(nest.body)
    parts: list[tuple[Index, Index, dict[Expr, Expr]]] = [(axis.start, axis.stop, {})]
    for test in postorder(roots_in(nest.body)):
        if not isinstance(test, Negative) or lookups_in(test.index) or not inner.isdisjoint(leaves_of(test.index)):
            continue
        slope = stride_along(test.index, axis.var)
        if slope not in (1, -1):
            continue
        rest = test.index - slope * axis.var
        flip, before, after = (-rest, TRUE, FALSE) if slope == 1 else (rest + 1, FALSE, TRUE)
        cut = [
            part
            for start, stop, outcomes in parts
            for part in (
                (start, minimum(stop, flip), {**outcomes, test: before}),
                (maximum(start, flip), stop, {**outcomes, test: after}),
            )
            if not nonnegative(part[0] - part[1])
        ]
        parts = cut if 0 < len(cut) <= _MOST_SEGMENTS else parts
    return [
        replace(nest, axes=(Axis(axis.var, start, stop),), body=replaced(nest.body, outcomes))
        for start, stop, outcomes in parts
    ]
