"""Grouping launches that do not depend on each other, such as an optimizer's.

A launch moves up past those that write nothing it touches and read nothing it writes. So where each
tensor takes several kernels, all first kernels make one batch and all second ones the next. The pieces
of a concatenation, which lie apart in one buffer, make one too.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..ir.arithmetic import bounds
from ..ir.plan import Buffer, Copy, Invoke, Launch, Plan, Step
from ..ir.statements import Store, Update
from ..ir.values import Value, View

# Moving launches up keeps temporaries alive for longer. Beyond so many bytes, a launch costs little beside its work.
_HELD_ON_CPU, _HELD_ON_GPU = 1 << 20, 1 << 26


class _Bytes(NamedTuple):
    """A part of a buffer; by default, all."""

    start: float = -math.inf
    end: float = math.inf

    def overlaps(self, other: "_Bytes") -> bool:
        return self.start < other.end and other.start < self.end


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
    read_at: defaultdict[Buffer, int] = defaultdict(int)
    written_at: defaultdict[Buffer, dict[_Bytes, int]] = defaultdict(dict)
    for launch in window:
        reads = {launch.memory[load.value] for load in launch.kernel.loads}
        reads.update(*(lenders.get(buffer, ()) for buffer in launch.memory.values()))
        writes = [(launch.memory[store.result], _bytes_written(store)) for store in launch.kernel.stores]
        touched = [*writes, *((buffer, _Bytes()) for buffer in reads)]
        earlier = [at for buffer, part in touched for other, at in written_at[buffer].items() if part.overlaps(other)]
        depth = 1 + max([*earlier, *(read_at[buffer] for buffer, _ in writes)], default=0)
        batches[depth].append(launch)
        for buffer in reads:
            read_at[buffer] = max(read_at[buffer], depth)
        for buffer, part in writes:
            written_at[buffer][part] = depth
    return [batches[depth] for depth in sorted(batches)]


def _bytes_written(store: Store) -> _Bytes:
    match isinstance(store, Update) and bounds(store.address):
        case (int(first), int(last)) if first <= last:
            return _Bytes(first * store.body.dtype.itemsize, (last + 1) * store.body.dtype.itemsize)
    return _Bytes()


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
