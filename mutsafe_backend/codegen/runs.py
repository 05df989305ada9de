"""Native runs: the stretches of a plan that the CPU's driver executes in one call.

A run keeps the order of its batches. It only allocates sooner and frees later than the plan does, and no two of its
temporaries share memory, so what the checker has proved of the plan holds of the run.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from ..ir.plan import Allocate, Batch, Buffer, Free, Invoke, Step
from ..ir.values import Host

_MOST_BYTES = 1 << 20  # What a run may allocate ahead of need.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Run:
    """Consecutive batches, with the allocations and frees between them."""

    first: Step
    allocated: Sequence[Buffer]  # The tensors that it makes beforehand.
    batches: Sequence[Batch]
    freed: Sequence[Buffer | Host]  # What it drops afterwards.
    offsets: dict[Buffer, int]  # Where the buffers that begin and end inside it lie in its workspace.
    workspace: int  # In bytes.


def with_runs(steps: Sequence[Step], native: Container[Batch], stops: Container[Step]) -> Iterator[Step | Run]:
    """The steps, with runs of `native` batches. The launcher has work of its own to do before each of `stops`."""
    stretch: list[Step] = []
    allocated: int | None = None  # The bytes since the stretch's first batch, if it has one.
    for step in steps:
        size = _bytes(step.buffer) if isinstance(step, Allocate) else 0
        is_native = isinstance(step, Allocate | Free) or step in native or _only_allocates(step)
        if not is_native or step in stops or (allocated is not None and allocated + size > _MOST_BYTES):
            yield from _as_run(stretch)
            stretch, allocated = [], None
        if not is_native:
            yield step
            continue
        stretch.append(step)
        if allocated is not None or isinstance(step, Batch):
            allocated = (allocated or 0) + size
    yield from _as_run(stretch)


def _as_run(stretch: list[Step]) -> Sequence[Step | Run]:
    batches = [step for step in stretch if isinstance(step, Batch)]
    if not batches:
        return stretch
    allocated = [step.buffer for step in stretch if isinstance(step, Allocate)]
    freed = dict.fromkeys(item for step in stretch if isinstance(step, Free) for item in step.items)
    offsets, end = {}, 0
    for buffer in allocated:
        if buffer in freed and (size := _bytes(buffer)) <= _MOST_BYTES:
            offsets[buffer], end = end, end + size
    tensors = [buffer for buffer in allocated if buffer not in offsets]
    return [Run(stretch[0], tensors, batches, [item for item in freed if item not in offsets], offsets, end)]


def _bytes(buffer: Buffer) -> int:
    """The room that a buffer takes in a workspace. One of a dynamic size, or on another device, never fits."""
    value = buffer.first
    if not isinstance(end := value.layout.end, int) or value.device.type != "cpu":
        return _MOST_BYTES + 1
    return -(-end * value.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _only_allocates(step: Step) -> bool:
    return isinstance(step, Invoke) and step.only_allocates
