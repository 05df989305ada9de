"""The pass that groups launches which do not depend on each other, such as an optimizer's.

A launch moves up past those that write nothing it touches and read nothing it writes. So where each
tensor takes several kernels, all first kernels make one batch and all second ones the next. The pieces
of a concatenation, which lie apart in one buffer, make one too.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..fusion.accesses import Borrows, borrows_in, precedes, reads, span_of, writes
from ..ir.plan import Batch, Buffer, Invoke, Launch, Placement, Plan, Step, buffers_of
from ..ir.statements import Store
from ..machine import Machines

_Span = tuple[int, int]  # The first and the last byte.
_WHOLE: _Span = (-(1 << 63), 1 << 63)


def batch_launches(plan: Plan, machines: Machines) -> Plan:
    """Regroup the launches of a plan that has no allocations or frees yet."""
    borrows = borrows_in(plan.program)
    lent = {value: buffer for step in plan.steps if isinstance(step, Invoke) for value, buffer in step.memory.items()}
    steps: list[Step] = []
    for part in _windows(plan, machines):
        steps += _by_depth(part, borrows, lent) if isinstance(part, list) else [part]
    return replace(plan, steps=tuple(steps))


def _windows(plan: Plan, machines: Machines) -> Iterator[list[Launch] | Step]:
    """The runs of launches that may be reordered among themselves, and the steps between the runs."""
    last_use = {buffer: work for work in plan.work for buffer in buffers_of(work)}
    kept = {*plan.entry.values(), *plan.exit.values()}
    window: list[Launch] = []
    held = 0  # The bytes of the temporaries that end in the window, and which reordering may keep alive together.
    for work in plan.work:
        device = work.kernel.device if isinstance(work, Launch) and not work.kernel.runs_alone else None
        if window and (device != window[0].kernel.device or held > machines(window[0].kernel.device).batched_bytes):
            yield window
            window, held = [], 0
        if isinstance(work, Launch) and device:
            window.append(work)
            held += sum(b.first.bytes_hint for b in set(work.memory.values()) - kept if last_use[b] is work)
        else:
            yield Batch((work,)) if isinstance(work, Launch) else work
    yield window


@dataclass
class _Written:
    """The latest batch that writes a buffer, and the spans that it writes there, apart and in ascending order."""

    depth: int = 0
    spans: list[_Span] = field(default_factory=list)

    def first_depth_for(self, span: _Span) -> int:
        """The earliest batch that may write `span`. Writes keep their order, since each update builds on the last."""
        return self.depth + bool(self.spans[self._meeting(span)])

    def add(self, span: _Span, depth: int) -> None:
        if depth > self.depth:
            self.depth, self.spans = depth, []
        met = self._meeting(span)  # The stores of one kernel may interleave.
        firsts, lasts = zip(span, *self.spans[met])
        self.spans[met] = [(min(firsts), max(lasts))]

    def _meeting(self, span: _Span) -> slice:
        start = bisect_left(self.spans, True, key=lambda other: not precedes(other, span))
        return slice(start, bisect_left(self.spans, True, start, key=lambda other: precedes(span, other)))


def _by_depth(window: list[Launch], borrows: Borrows, lent: Placement) -> list[Batch]:
    """Put each launch in the earliest batch that follows all it depends on. A read counts for its whole buffer."""
    if len(window) == 1:
        return [Batch(tuple(window))]
    batches: defaultdict[int, list[Launch]] = defaultdict(list)
    read_at: defaultdict[Buffer, int] = defaultdict(int)
    written: defaultdict[Buffer, _Written] = defaultdict(_Written)
    for launch in window:
        accesses = (access for access in reads(launch.kernel, borrows) if not access.update)
        sources = {(launch.memory if access.load else lent)[access.value] for access in accesses}
        targets = [(launch.memory[store.result], _span_written(store)) for store in launch.kernel.stores]
        after_writes = (written[buffer].depth + 1 for buffer in sources)
        after_both = (max(read_at[buffer] + 1, written[buffer].first_depth_for(span)) for buffer, span in targets)
        depth = max([1, *after_writes, *after_both])
        batches[depth].append(launch)
        for buffer in sources:
            read_at[buffer] = max(read_at[buffer], depth)
        for buffer, span in targets:
            written[buffer].add(span, depth)
    return [Batch(tuple(batches[depth])) for depth in sorted(batches)]


def _span_written(store: Store) -> _Span:
    """The bytes that a store spans, gaps included: threads that wrote interleaved pieces would share cache lines."""
    match span_of(*writes(store, store.result)):
        case (int(first), int(last)) if first <= last:
            return first, last
    return _WHOLE
