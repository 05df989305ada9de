"""Where a launcher checks that tensors have memory.

Only a tensor that others have held may lack it: an input, a constant, or an operand or result of a custom operator.
Each is checked before its elements are first reached, so one that is only asked for its shape, or that a custom
operator allocates first, is left alone as it is in eager.
"""

from dataclasses import dataclass

from ..ir.plan import Buffer, Invoke, Launch, Plan, Step, Work, buffers_of, work_in
from ..ir.program import EMPTY, ONEDNN_PRODUCT, Call
from ..ir.values import Origin, Value, View
from ..runtime.memory import Use


@dataclass(frozen=True)
class MemoryChecks:
    """The tensors that a launcher checks as it begins, and those that it checks before later steps."""

    on_entry: dict[int, Use]  # By place among the inputs.
    before: dict[Step, dict[Buffer, Use]]


def place_memory_checks(plan: Plan) -> MemoryChecks:
    program, checks = plan.program, MemoryChecks({}, {})
    updated = {plan.entry[value] for value in program.obligations}
    in_kernels = buffers_in_kernels(plan)
    places = {plan.entry[item.value]: n for n, item in enumerate(program.inputs) if isinstance(item, View)}
    unchecked = {buffer: f"input {place}" for buffer, place in places.items()}
    unchecked |= {plan.entry[key]: "a constant" for key in program.constants if isinstance(key, Value)}

    def reach(buffer: Buffer, step: Step, user: Origin) -> None:
        if description := unchecked.pop(buffer, None):
            use = Use(f"{description} (used by {user})", buffer in updated, buffer in in_kernels)
            if buffer in places:
                checks.on_entry[places[buffer]] = use
            else:
                checks.before.setdefault(step, {})[buffer] = use

    for step in plan.steps:
        for work in work_in(step):
            for buffer in (*_reached_by(work), *plan.taken.intersection(buffers_of(work))):
                reach(buffer, step, work.origin)
            if isinstance(work, Invoke) and _is_custom(work.call):
                for buffer in buffers_of(work):
                    places.pop(buffer, None)
                    unchecked[buffer] = f"an operand or result of {work.origin}"
    return checks


def buffers_in_kernels(plan: Plan) -> set[Buffer]:
    return {buffer for work in plan.work if isinstance(work, Launch) for buffer in buffers_of(work)}


def _reached_by(work: Work) -> list[Buffer]:
    """The buffers whose elements are reached. A view counts, since eager checks its bounds as it makes it."""
    if not isinstance(work, Invoke) or not (_is_custom(work.call) or _takes_only_shapes(work.call)):
        return buffers_of(work)
    views = [(item, work.memory[item.value]) for item in work.call.operands if isinstance(item, View)]
    return [buffer for view, buffer in views if not is_all_of(view, buffer)]


def _is_custom(call: Call) -> bool:
    return not str(call.function).startswith(("aten.", "prims.", EMPTY, ONEDNN_PRODUCT))


def _takes_only_shapes(call: Call) -> bool:
    name = str(call.function).split(".")[1]
    return name.endswith("_like") or name.startswith("new_")


def is_all_of(view: View, buffer: Buffer) -> bool:
    """Whether the tensor that holds the buffer is that very view."""
    return (view.layout, view.dtype) == (buffer.first.layout, buffer.first.dtype) and not (
        view.conjugated or view.negated
    )
