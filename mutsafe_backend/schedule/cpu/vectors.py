"""Vector loops."""

from ...ir.loops import Kind, Loop, Schedule, loop, walk
from ..rewriting import each_loop

LANES = 16  # Floats in the widest vector.


def vectorize(schedule: Schedule) -> Schedule:
    """Runs each innermost loop that is parallel in vector lanes."""

    def vectorized(nest: Loop) -> list[Loop] | None:
        if any(isinstance(node, Loop) and node.axes for node in walk(nest.body)):
            return None
        return [loop(Kind.PARALLEL, nest.axes[:-1], loop(Kind.VECTOR, nest.axes[-1], *nest.body))]

    return each_loop(schedule, vectorized, Kind.PARALLEL)
