"""Grouping neighbouring launches that do not depend on each other, such as an optimizer's."""

from collections.abc import Iterator

from ..ir.plan import Buffer, Copy, Launch, Plan, Step


def buffers_of(step: Step) -> list[Buffer]:
    return [step.source, step.target] if isinstance(step, Copy) else list(step.memory.values())


def batched(plan: Plan) -> Iterator[list[Launch] | Step]:
    """The plan's steps, with the launches in lists."""
    last_use = {buffer: step for step in plan.steps for buffer in buffers_of(step)}
    held = {*plan.entry.values(), *plan.exit.values()}
    batch: list[Launch] = []
    read: set[Buffer] = set()
    written: set[Buffer] = set()
    is_closed = False
    for step in plan.steps:
        if not isinstance(step, Launch):
            yield from [batch, step] if batch else [step]
            batch, read, written, is_closed = [], set(), set(), False
            continue
        kernel, touched = step.kernel, set(step.memory.values())
        writes = {step.memory[store.result] for store in kernel.stores}
        if batch and (
            is_closed or kernel.checks or kernel.device != batch[0].kernel.device or written & touched or read & writes
        ):
            yield batch
            batch, read, written = [], set(), set()
        batch.append(step)
        read |= touched
        written |= writes
        # A batch keeps all its tensors alive at once, so it ends where a temporary could be freed.
        is_closed = bool(kernel.checks) or any(last_use[buffer] is step for buffer in touched - held)
    if batch:
        yield batch
