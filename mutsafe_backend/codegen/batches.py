"""Grouping launches that do not depend on each other, such as an optimizer's.

A launch moves up past those that write nothing it touches and read nothing it writes. So where each
tensor takes several kernels, all first kernels make one batch and all second ones the next.
"""

from collections import defaultdict
from collections.abc import Iterator

from ..ir.plan import Buffer, Copy, Invoke, Launch, Plan, Step
from ..ir.values import Value, View

# Moving launches up keeps temporaries alive for longer. Beyond so many bytes, a launch costs little beside its work.
_HELD_ON_CPU, _HELD_ON_GPU = 1 << 20, 1 << 26


def buffers_of(step: Step) -> list[Buffer]:
    return [step.source, step.target] if isinstance(step, Copy) else list(step.memory.values())


def written_by(step: Step) -> set[Buffer]:
    if isinstance(step, Launch):
        return {step.memory[store.result] for store in step.kernel.stores}
    return {step.target} if isinstance(step, Copy) else {step.memory[value] for value in step.call.updates}


def batched(plan: Plan) -> Iterator[list[Launch] | Step]:
    """The plan's steps, with the launches in lists."""
    last_use = {buffer: step for step in plan.steps for buffer in buffers_of(step)}
    kept, lenders = {*plan.entry.values(), *plan.exit.values()}, _lenders(plan)
    window: list[Launch] = []
    held = 0
    for step in plan.steps:
        may_move = isinstance(step, Launch) and not step.kernel.checks
        if window and not (may_move and _has_room(window, step, held)):
            yield from _by_depth(window, lenders)
            window, held = [], 0
        if isinstance(step, Launch) and may_move:
            window.append(step)
            held += sum(b.first.bytes_hint for b in set(step.memory.values()) - kept if last_use[b] is step)
        else:
            yield [step] if isinstance(step, Launch) else step
    yield from _by_depth(window, lenders)


def _has_room(window: list[Launch], step: Step, held: int) -> bool:
    device = window[0].kernel.device
    most = _HELD_ON_CPU if device.type == "cpu" else _HELD_ON_GPU
    return isinstance(step, Launch) and step.kernel.device == device and held <= most


def _by_depth(window: list[Launch], lenders: dict[Buffer, set[Buffer]]) -> list[list[Launch]]:
    batches: defaultdict[int, list[Launch]] = defaultdict(list)
    touched_at: dict[Buffer, int] = {}
    written_at: dict[Buffer, int] = {}
    for launch in window:
        touched = {each for buffer in launch.memory.values() for each in (buffer, *lenders.get(buffer, ()))}
        writes = written_by(launch)
        depth = 1 + max(*(written_at.get(b, 0) for b in touched), *(touched_at.get(b, 0) for b in writes), 0)
        batches[depth].append(launch)
        touched_at.update({buffer: max(depth, touched_at.get(buffer, 0)) for buffer in touched})
        written_at.update(dict.fromkeys(writes, depth))
    return [batches[depth] for depth in sorted(batches)]


def _lenders(plan: Plan) -> dict[Buffer, set[Buffer]]:
    """The buffers whose memory a call's result may share."""
    homes: defaultdict[Value, set[Buffer]] = defaultdict(set)
    lenders: dict[Buffer, set[Buffer]] = {}
    for step in plan.steps:
        if isinstance(step, Invoke):
            for value, buffer in step.memory.items():
                homes[value].add(buffer)
            for returned in step.call.returns:
                if isinstance(returned.item, View) and returned.borrows:
                    lenders[step.memory[returned.item.value]] = set().union(*(homes[v] for v in returned.borrows))
    return lenders
