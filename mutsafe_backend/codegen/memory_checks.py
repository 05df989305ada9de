"""Where a launcher checks that tensors have memory.

Only a tensor that others have held may lack it: an input, a constant, or an operand or result of a custom operator.
Each is checked before its elements are first reached, so one that is only asked for its shape, or that a custom
operator allocates first, is left alone as it is in eager.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..bufferize.batches import buffers_of, written_by
from ..compat.operators import Operator
from ..ir.plan import Buffer, Copy, Invoke, Launch, Plan, Step
from ..ir.program import Call
from ..ir.values import Origin, Value, View
from ..runtime.memory import Use


@dataclass(frozen=True)
class MemoryChecks:
    on_entry: dict[int, Use]  # By place among the inputs.
    before: dict[int, dict[Buffer, Use]]  # By place in the work.


def place_memory_checks(plan: Plan, work: Sequence[list[Launch] | Step]) -> MemoryChecks:
    program, checks = plan.program, MemoryChecks({}, {})
    updated = {plan.entry[value] for value in program.obligations}
    in_kernels, taken = buffers_in_kernels(plan), taken_inputs(plan)
    places = {plan.entry[item.value]: n for n, item in enumerate(program.inputs) if isinstance(item, View)}
    unchecked = {buffer: f"input {place}" for buffer, place in places.items()}
    unchecked |= {plan.entry[key]: "a constant" for key in program.constants if isinstance(key, Value)}

    def reach(buffer: Buffer, time: int, user: str) -> None:
        if description := unchecked.pop(buffer, None):
            use = Use(f"{description} (used by {user})", buffer in updated, buffer in in_kernels)
            if buffer in places:
                checks.on_entry[places[buffer]] = use
            else:
                checks.before.setdefault(time, {})[buffer] = use

    for time, unit in enumerate(work):
        for step in unit if isinstance(unit, list) else [unit]:
            origin = step.kernel.origins[-1] if isinstance(step, Launch) else _origin_of(step)
            user = f"{origin.operator} at {origin.source}"
            for buffer in (*_reached_by(step), *taken.intersection(buffers_of(step))):
                reach(buffer, time, user)
            if isinstance(step, Invoke) and _is_custom(step.call):
                for buffer in buffers_of(step):
                    places.pop(buffer, None)
                    unchecked[buffer] = f"an operand or result of {user}"
    return checks


def buffers_in_kernels(plan: Plan) -> set[Buffer]:
    return {buffer for step in plan.steps if isinstance(step, Launch) for buffer in buffers_of(step)}


def taken_inputs(plan: Plan) -> set[Buffer]:
    """The donated inputs that the plan writes over. On entry, the launcher clones those that others still hold."""
    written = {buffer for step in plan.steps for buffer in written_by(step)}
    return written.intersection(plan.entry[value] for value in plan.program.donated)


def _origin_of(step: Invoke | Copy) -> Origin:
    return step.call.origin if isinstance(step, Invoke) else step.origin


def _reached_by(step: Step) -> list[Buffer]:
    """Eager checks the bounds of a view as it makes one, and the launcher does not. So a view counts as reached."""
    if not isinstance(step, Invoke) or not (_is_custom(step.call) or _takes_only_shapes(step.call)):
        return buffers_of(step)
    views = [(item, step.memory[item.value]) for item in step.call.operands if isinstance(item, View)]
    return [buffer for view, buffer in views if not is_all_of(view, buffer)]


def _is_custom(call: Call) -> bool:
    if isinstance(call.function, Operator):
        return call.function.namespace not in ("aten", "prims")
    return call.function is not torch.empty_strided


def _takes_only_shapes(call: Call) -> bool:
    name = call.function.__name__.partition(".")[0]
    return name.endswith("_like") or name.startswith("new_")


def is_all_of(view: View, buffer: Buffer) -> bool:
    return (view.layout, view.dtype) == (buffer.first.layout, buffer.first.dtype) and not (
        view.conjugated or view.negated
    )
