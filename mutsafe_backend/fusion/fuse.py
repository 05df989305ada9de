"""Stage 7: grouping statements into kernels.

Statements are taken in order. Each joins the groups that produce its operands, and nearby groups
that read the same data, if one of the two can move to the other without overtaking anything it must
follow. So the order stays valid at every step, and no cycle can form.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from ..ir.index import variables
from ..ir.kernel import Kernel
from ..ir.program import Call, Node, Program, defined_by, used_by
from ..ir.statements import Check, Statement, Store
from ..ir.values import Host, Value
from ..machine import Machines
from .attention import fuse_attention
from .hazards import Ordering, order_writes
from .hoist_invariants import hoist_invariants
from .inline import always_in_memory, inline
from .lag import with_lag
from .masked_tiles import skip_masked_tiles
from .merge_updates import merge_updates
from .moments import expand_moments
from .nest import Nest, Surroundings
from .onednn_products import choose_onednn
from .postpone import postpone_calls
from .privatize_scatters import privatize_scatters
from .refusals import Obstacle, Refusal, Refused
from .reverse_scans import reverse_scans
from .short_loops import unroll_reductions
from .simplify import simplify
from .split_reductions import split_reductions

_PASSES = (
    fuse_attention,
    choose_onednn,
    inline,
    merge_updates,
    privatize_scatters,
    simplify,
    skip_masked_tiles,
    reverse_scans,
    expand_moments,
    unroll_reductions,
    hoist_invariants,
    split_reductions,
)
# Groups that only share an operand join if they are this near; moving further would keep tensors alive.
_NEARBY_CALLS, _SIBLINGS_TRIED, _PRODUCERS_TRIED = 4, 3, 12


@dataclass(frozen=True)
class Fused:
    program: Program  # After inlining, splitting and reordering.
    steps: tuple[Kernel | Call, ...]
    refusals: tuple[Refused, ...]
    home: Mapping[Value, Value]  # For values that are expected to share memory, the first of them.


def fuse(program: Program, machines: Machines, show: Callable[[str, Program], None]) -> Fused:
    """Rewrites the program and groups its statements. `show` gets the name and the result of each pass."""
    for rewrite in _PASSES:
        program = rewrite(program, machines)
        show(rewrite.__name__, program)
    ordering = order_writes(program)
    show(order_writes.__name__, ordering.program)
    return _Fuser(ordering, machines).run()


@dataclass(eq=False)
class _Group:
    content: Nest | Call
    members: list[Node]
    device: torch.device
    position: int
    before: set[_Group]
    after: set[_Group] = field(default_factory=set)


class _Fuser:
    def __init__(self, ordering: Ordering, machines: Machines) -> None:
        self._ordering, self._program, self._machines = ordering, ordering.program, machines
        self._position = 0  # Of the node that is being placed.
        self._last_read = {item: place for place, node in enumerate(self._program.nodes) for item in used_by(node)}
        self._in_memory = always_in_memory(self._program)
        self._group_of: dict[Node, _Group] = {}
        self._producer: dict[Value | Host, Node] = {}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        self._calls_before = list(itertools.accumulate(isinstance(node, Call) for node in self._program.nodes))
        self._names = (f"fused{number}" for number in itertools.count())  # Loops of one name and extent are one loop.
        self._refusals: list[tuple[Node, Node, Refusal]] = []

    def run(self) -> Fused:
        for position, node in enumerate(self._program.nodes):
            before = {self._group_of[earlier] for earlier in self._ordering.after[node]}
            self._position, device = position, self._device(node)
            content = node if isinstance(node, Call) else Nest.of(node, self._machines(device))
            group = self._group_of[node] = _Group(content, [node], device, position, before)
            for earlier in before:
                earlier.after.add(group)
            if isinstance(node, Statement):
                self._join_others(node, position)
            self._producer.update(dict.fromkeys(defined_by(node), node))
        steps = self._steps()
        followers = {step: [steps[later] for later in group.after] for group, step in steps.items()}
        order = postpone_calls(list(steps.values()), followers, self._program)
        # Fusion may find that a value's only load is always masked off, which leaves its kernel nothing to store.
        order = [step for step in order if isinstance(step, Call) or step.statements]
        return Fused(self._program, tuple(order), tuple(self._refused(steps)), self._ordering.home)

    def _device(self, node: Node) -> torch.device:
        if isinstance(node, Store):
            return node.result.device
        return node.loads[0].value.device if isinstance(node, Check) and node.loads else torch.device("cpu")

    def _join_others(self, statement: Statement, position: int) -> None:
        producers = [self._producer[load.value] for load in statement.loads if load.value in self._producer]
        producers = [node for node in dict.fromkeys(producers) if isinstance(node, Statement)]
        producers.sort(key=lambda node: -self._group_of[node].position)
        for producer in producers[:_PRODUCERS_TRIED]:
            if refusal := self._join(producer, statement):
                self._refusals.append((producer, statement, refusal))
        for sibling in self._siblings(statement, position):
            distance = self._calls_before[position] - self._calls_before[self._group_of[sibling].position]
            if distance <= _NEARBY_CALLS:
                self._join(sibling, statement)

    def _siblings(self, statement: Statement, position: int) -> list[Node]:
        """Recent statements that stream through a value that this one reads too."""
        found: list[Node] = []
        loops = {*statement.axes, *statement.reduced}
        for load in statement.loads:
            readers = self._readers[load.value]
            is_stream = bool(loops) and loops == set(variables(load.address))
            found += [node for node in readers[: -_SIBLINGS_TRIED - 1 : -1] if is_stream or isinstance(node, Check)]
            if is_stream and statement not in readers[-1:]:
                readers.append(statement)
        # The second halves of split reductions are too small for a launch each.
        previous = [
            node for node in self._program.nodes[max(position - 4, 0) : position] if isinstance(node, Statement)
        ]
        found += [
            node
            for node in previous
            if statement.reduced and (node.loops, node.reduced) == (statement.loops, statement.reduced)
        ]
        return list(dict.fromkeys(found))

    def _join(self, one: Node, other: Node) -> Refusal | None:
        """Put two statements in one group, or say why not."""
        first, second = sorted((self._group_of[one], self._group_of[other]), key=lambda group: group.position)
        if first is second:
            return None
        assert isinstance(first.content, Nest) and isinstance(second.content, Nest)
        if first.device != second.device:
            return Refusal(Obstacle.DEVICES)
        if all(earlier.position <= first.position for earlier in second.before):
            position = first.position
        elif all(later.position >= second.position for later in first.after):
            position = second.position
        else:
            # Best named is a step that follows the first and precedes the second.
            between = max(second.before, key=lambda group: (group in first.after, group.position))
            return Refusal(Obstacle.STEP_BETWEEN, between.members[0])
        facts = self._names, self._ordering.home, self._program.obligations, self._in_memory, self._is_pending
        try:
            nest = first.content.joined(second.content, Surroundings(self._machines(first.device), *facts))
        except Refusal as refusal:
            return refusal.with_traceback(None)  # Its frames hold the nests that were tried.
        self._absorb(first, second, nest, position)
        return None

    def _is_pending(self, value: Value) -> bool:
        return self._last_read.get(value, -1) >= self._position

    def _absorb(self, group: _Group, other: _Group, nest: Nest, position: int) -> None:
        group.content, group.position = nest, position
        group.members += other.members
        self._group_of.update(dict.fromkeys(other.members, group))
        for earlier in other.before:
            earlier.after.discard(other)
            earlier.after.add(group)
        for later in other.after:
            later.before.discard(other)
            later.before.add(group)
        group.before |= other.before
        group.after |= other.after
        group.before.discard(group)
        group.after.discard(group)

    def _steps(self) -> dict[_Group, Kernel | Call]:
        groups = sorted(set(self._group_of.values()), key=lambda group: group.position)
        needed = set(self._program.left_to_caller)
        for group in groups:
            parts = group.content.statements if isinstance(group.content, Nest) else [group.content]
            needed.update(item for part in parts for item in used_by(part))
        return {group: self._step(group, needed) for group in groups}

    def _refused(self, steps: Mapping[_Group, Kernel | Call]) -> Iterator[Refused]:
        """The refusals that no later join has overcome."""
        for producer, consumer, refusal in self._refusals:
            if self._group_of[producer] is not self._group_of[consumer]:
                subject = refusal.subject
                named = steps[self._group_of[subject]] if isinstance(subject, Node) else subject
                yield Refused(producer.origin, consumer.origin, refusal.obstacle, named)

    def _step(self, group: _Group, needed: set[Value | Host]) -> Kernel | Call:
        if isinstance(group.content, Call):
            return group.content
        kernel = group.content.kernel(needed, group.device)
        return (self._machines(group.device).has_threads and with_lag(kernel, self._ordering.home)) or kernel
