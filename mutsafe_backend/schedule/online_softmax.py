"""Finding a maximum and its sum of exponentials in one loop, after Milakov and Gimelshein."""

from dataclasses import replace

from ..ir.expr import Op, const
from ..ir.loops import Accumulate, Instruction, Loop, Schedule, replaced, transform, walk


def online_softmax(schedule: Schedule) -> Schedule:
    """Moves each sum of `exp(x - peak)` into the loop that finds `peak`, the maximum of `x`."""
    steps = [node for node in walk(schedule.body) if isinstance(node, Accumulate) and not node.is_scan]
    maxima = {(step.terms[0], step.state[0]): step for step in steps if step.monoid == "maximum"}
    for step in steps:
        match step:
            case Accumulate("add", _, (Op("exp", (Op("sub", operands),)),)) if operands in maxima:
                return online_softmax(_merged(schedule, maxima[operands], step))
    return schedule


def _merged(schedule: Schedule, maximum: Accumulate, normalizer: Accumulate) -> Schedule:
    (peak,), (total,), (x,) = maximum.state, normalizer.state, maximum.terms

    def merged(node: Instruction) -> list[Instruction] | None:
        if node is maximum:
            return [Accumulate("softmax", (peak, total), (x, const(1, x.dtype)))]
        return [] if node is normalizer or (isinstance(node, Loop) and not node.body) else None

    # An infinite peak makes eager's sum NaN, by way of `peak - peak`.
    return replace(schedule, body=replaced(transform(schedule.body, merged), {total: total + (peak - peak)}))
