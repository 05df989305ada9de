"""The pass that gives every value a buffer. Nothing else decides that anything happens in place.

A plan that copies each destination before it is updated, and each input's new contents at the end,
is right. From there, a write takes over an existing buffer unless it could land between some read
and the definition of what that read wants.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator

from ..fusion.accesses import Access, overlaps, race_reason, races, reads, writes
from ..fusion.fuse import Fused
from ..fusion.in_place_candidates import InPlaceCandidates
from ..ir.kernel import Kernel
from ..ir.plan import OUT_FORMS, Batch, Buffer, Copy, Invoke, Launch, Plan, Step, work_in, written_by
from ..ir.program import Call, Node, defined_by, subject
from ..ir.statements import Define, Store, Update
from ..ir.values import Origin, Value, View


def assign_storage(fused: Fused, *, in_place: bool = True) -> Plan:
    """A plan in which each launch is a batch of its own, and which has no allocations or frees yet."""
    return _Planner(fused, in_place).run()


class _Planner:
    """The walk over the fused steps that chooses a buffer for each value as it is written."""

    def __init__(self, fused: Fused, in_place: bool) -> None:
        self._program, self._work, self._in_place = fused.program, fused.steps, in_place
        self._candidates, self._home = InPlaceCandidates(fused.program), fused.home
        self._steps: list[Step] = []
        self._buffer: dict[Value, Buffer] = {}
        self._tenants: dict[Buffer, list[Value]] = {}  # The values in each buffer that may still be read.
        self._scratch: set[Buffer] = set()  # Buffers that are certainly nobody else's.
        self._claimed: set[Buffer] = set()  # Buffers that the current step writes.
        self._origin: dict[Value, Origin] = {}
        self._hindrance: dict[Value, str] = {}  # Why an input's new contents were not computed in place.
        self._reads: dict[Value, deque[tuple[float, Access]]] = defaultdict(deque)
        for time, step in enumerate(fused.steps):
            for access in reads(step, self._candidates.borrows):
                self._reads[access.value].append((time, access))
        for value in self._candidates.final:
            self._reads[value].append((math.inf, Access(value)))

    def run(self) -> Plan:
        entry = {value: self._settle(value, self._new_buffer(value)) for value in self._program.given}
        self._scratch.update(entry[value] for value in self._program.donated)
        for time, step in enumerate(self._work):
            self._claimed.clear()
            self._steps.append(self._launch(step, time) if isinstance(step, Kernel) else self._invoke(step, time))
        for target, value in self._program.obligations.items():
            if self._buffer[value] is not entry[target]:
                reason = f"{target} gets its new contents at the end: {self._hindrance[value]}"
                self._steps.append(Copy(value, self._buffer[value], entry[target], reason, self._origin[value]))
                self._buffer[value] = entry[target]
        results = (item for item in self._program.results if isinstance(item, Value))
        written = {buffer for step in self._steps for work in work_in(step) for buffer in written_by(work)}
        taken = frozenset(entry[value] for value in self._program.donated) & written
        return Plan(self._program, entry, tuple(self._steps), {value: self._buffer[value] for value in results}, taken)

    def _launch(self, kernel: Kernel, time: int) -> Batch:
        # Writes with a particular buffer in mind choose first.
        for store in sorted(
            kernel.stores, key=lambda s: not (isinstance(s, Update) or s.result in self._candidates.replaces)
        ):
            if isinstance(store, Update):
                self._update(store, store.result, store.destination, time)
            else:
                self._settle(store.result, self._buffer_for(store, kernel, time))
            self._origin[store.result] = store.origin
        return Batch((Launch(kernel, {value: self._buffer[value] for value in kernel.values}),))

    def _invoke(self, call: Call, time: int) -> Invoke:
        for new, old in call.updates.items():
            self._update(call, new, old, time)
            self._origin[new] = call.origin
        for value in defined_by(call)[len(call.updates) :]:
            if isinstance(value, Value):
                buffer = self._settle(value, self._new_buffer(value))
                # Operators with several results, and users' own, may return one tensor twice, or a kept one.
                if len(call.returns) == 1 and not call.ordered and value not in self._candidates.borrows:
                    self._scratch.add(buffer)
        touched = (*map(subject, call.operands), *defined_by(call))
        memory = {value: self._buffer[value] for value in touched if isinstance(value, Value)}
        # A result in a buffer of ours has the traced layout for certain. Sparse tensors are hosts, and take no `out=`.
        items = (*call.operands, *(returned.item for returned in call.returns))
        has_out = call.function in OUT_FORMS and len(call.returns) == 1 and all(isinstance(x, View) for x in items)
        return Invoke(call, memory, has_out)

    def _update(self, node: Node, new: Value, old: Value, time: int) -> None:
        own_read = (time, Access(old, update=new))
        buffer = source = self._buffer[old]
        self._reads[old].remove(own_read)
        if old in self._hindrance:
            self._hindrance[new] = self._hindrance[old]
        if reason := self._obstacle(node, new, source, time):
            buffer, self._hindrance[new] = self._new_buffer(old), reason
            self._scratch.add(buffer)
            self._steps.append(Copy(old, source, buffer, reason, node.origin))
        self._settle(new, buffer)

    def _buffer_for(self, store: Store, kernel: Kernel, time: int) -> Buffer:
        value = store.result
        if target := self._candidates.replaces.get(value):
            reason = self._obstacle(store, value, self._buffer[target], time)
            if not reason:
                return self._buffer[target]
            self._hindrance[value] = reason
        for buffer in self._spent_operands(store, kernel):
            if not self._obstacle(store, value, buffer, time):
                return buffer
        self._scratch.add(buffer := self._new_buffer(value))
        return buffer

    def _spent_operands(self, store: Store, kernel: Kernel) -> Iterator[Buffer]:
        """Buffers that a pointwise result would fit exactly. They are warm in the cache, and need no page faults."""
        value = store.result
        if isinstance(store, Define) and value.layout.is_dense:
            for load in kernel.loads:
                buffer = self._buffer[load.value]
                fits = buffer.first.dtype == value.dtype and buffer.first.layout.footprint == value.layout.footprint
                if fits and buffer in self._scratch and load.address in store.addresses:
                    yield buffer

    def _obstacle(self, node: Node, value: Value, buffer: Buffer, time: int) -> str | None:
        """Why `node` cannot write `value` to `buffer`, if there is a reason."""
        if not self._in_place:
            return "this is the plan that copies everything"
        if buffer in self._claimed:
            return "the same step writes another result there"
        if objection := self._candidates.objection(value, buffer.first):
            return objection
        step, written = self._work[time], writes(node, value)
        for when, access in self._coming_reads(buffer, time):
            if when == time and isinstance(step, Kernel) and isinstance(node, Store) and access.load:
                is_delayed = value in step.delayed and self._home[value] is self._home.get(access.value)
                if not is_delayed and races(node, access.load, step.statements):
                    return race_reason(node, access.value)
            elif overlaps(access, written):
                return f"the old contents of {access.value} are {self._purpose(when)}"
        return None

    def _coming_reads(self, buffer: Buffer, time: int) -> Iterator[tuple[float, Access]]:
        tenants = self._tenants[buffer]
        for value in tenants:
            while self._reads[value] and self._reads[value][0][0] < time:
                self._reads[value].popleft()
        tenants[:] = [value for value in tenants if self._reads[value]]
        return (read for value in tenants for read in self._reads[value])

    def _purpose(self, when: float) -> str:
        if when == math.inf:
            return "returned, or saved for backward"
        step = self._work[int(when)]
        origin = step.origin if isinstance(step, Call) else step.origins[-1]
        return f"still needed by {origin.operator} ({origin.source})"

    def _new_buffer(self, value: Value) -> Buffer:
        buffer = Buffer(f"b{len(self._tenants)}", value)
        self._tenants[buffer] = []
        return buffer

    def _settle(self, value: Value, buffer: Buffer) -> Buffer:
        self._buffer[value] = buffer
        self._tenants[buffer].append(value)
        self._claimed.add(buffer)
        return buffer
