"""Clearing the way for writes in place.

A write can go over an old value only if nobody reads the overwritten elements afterwards. This pass
moves such readers before the write, and where that is impossible gives them a copy of just what
they read. It promises nothing: storage assignment makes the decision, on the fused kernels.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from ..ir.expr import Expr, Load
from ..ir.index import hint
from ..ir.layout import axes, iterations, loops_of
from ..ir.program import Call, Node, Program, defined_by, has_effect, updates_of, used_by
from ..ir.statements import Check, Define, Statement, Store
from ..ir.traversal import Rewriter, loads_in
from ..ir.values import Host, Value
from .accesses import Access, overlaps, race_reason, races, reads, writes
from .in_place_candidates import InPlaceCandidates
from .loops import set_aside

# A reader that needs more nodes moved with it than this gets a copy, which keeps the pass linear.
_MOST_MOVED, _MOST_NESTED = 256, 32


@dataclass(frozen=True)
class Ordering:
    program: Program
    after: dict[Node, list[Node]]  # What each node may not overtake: its producers, earlier readers, earlier effects.
    home: dict[Value, Value]  # For values expected to share memory, the first of them.


def order_writes(program: Program) -> Ordering:
    return _Orderer(program).run()


class _Orderer:
    """Orders nodes so that writes can be in place. It knows them by number, since resolving a hazard replaces them."""

    def __init__(self, program: Program) -> None:
        self._program, self._candidates = program, InPlaceCandidates(program)
        self._nodes = list(program.nodes)
        self._producer: dict[Value | Host, int] = {}
        self._readers: dict[Value, list[int]] = defaultdict(list)
        self._follows: dict[int, list[int]] = defaultdict(list)  # Beyond its producers.
        self._barrier: dict[int, int] = {}
        self._last_barrier: list[int] = []
        self._placed: dict[int, None] = {}
        self._waiting: list[int] = []  # Writers whose readers are being moved.
        self._home: dict[Value, Value] = {}
        self._exposed: dict[Value, list[tuple[int, Value]]] = {}  # Per home: readers that a next write may harm.

    def run(self) -> Ordering:
        self._survey()
        for number in range(len(self._program.nodes)):
            if number not in self._placed:
                self._place(number)
        nodes = self._nodes
        after = {nodes[number]: [nodes[earlier] for earlier in self._needs(number)] for number in self._placed}
        return Ordering(replace(self._program, nodes=tuple(after)), after, self._home)

    def _survey(self) -> None:
        check: int | None = None
        call: int | None = None
        effect = barrier = None
        in_inputs = {*self._program.obligations, *self._candidates.replaces}
        for number, node in enumerate(self._nodes):
            self._register(number)
            in_inputs.update(new for new, old in updates_of(node).items() if old in in_inputs)
            # A check or a call that fails must not find writes done that eager makes after it.
            if not in_inputs.isdisjoint(defined_by(node)):
                self._follows[number] += [earlier for earlier in (check, call) if earlier is not None]
            if barrier is not None:
                self._follows[number].append(barrier)
                self._barrier[number] = barrier
            if has_effect(node):
                self._follows[number] += [] if effect is None else [effect]
                effect = number
            check = number if isinstance(node, Check) else check
            call = number if isinstance(node, Call) else call
            barrier = number if isinstance(node, Call) and node.barrier else barrier

    def _register(self, number: int) -> None:
        node = self._nodes[number]
        self._producer.update(dict.fromkeys(defined_by(node), number))
        for value in dict.fromkeys(access.value for access in reads(node, self._candidates.borrows)):
            self._readers[value].append(number)

    def _needs(self, number: int) -> list[int]:
        producers = (self._producer.get(item) for item in used_by(self._nodes[number]))
        return [*(producer for producer in producers if producer is not None), *self._follows[number]]

    def _place(self, number: int) -> None:
        node = self._nodes[number]
        targets = dict(updates_of(node))
        if isinstance(node, Define) and node.result in self._candidates.replaces:
            targets[node.result] = self._candidates.replaces[node.result]
        self._waiting.append(number)
        claimed: set[Value] = set()  # Two targets of one call may start from the same value.
        for new, old in targets.items():
            home = self._home.setdefault(old, old)
            if home not in claimed and old not in self._candidates.final and not self._candidates.objection(new, home):
                self._clear_way(number, new, home)
                claimed.add(home)
        self._placed[self._waiting.pop()] = None
        if isinstance(node, Call) and node.barrier:
            self._last_barrier = [number]

    def _clear_way(self, writer: int, new: Value, home: Value) -> None:
        if home not in self._exposed:
            self._exposed[home] = [(reader, home) for reader in self._readers[home]]
        written = writes(self._nodes[writer], new)
        for reader, value in list(self._exposed[home]):
            harmed = [] if reader == writer or reader in self._placed else self._harmed(reader, value, written)
            if harmed and not (self._move_up(reader) or self._give_copy(reader, harmed, writer)):
                return
        self._resolve_own_reads(writer, home)
        exposed = self._exposed[home]
        self._follows[writer] += [reader for reader, _ in exposed if reader in self._placed]
        exposed[:] = [(reader, value) for reader, value in exposed if reader not in self._placed and reader != writer]
        exposed += [(reader, new) for reader in self._readers[new]]
        self._home[new] = home

    def _harmed(self, reader: int, value: Value, written: list[Access]) -> list[Access]:
        return [
            a for a in reads(self._nodes[reader], self._candidates.borrows) if a.value is value and overlaps(a, written)
        ]

    def _move_up(self, reader: int) -> bool:
        needed, pending = {reader}, [reader]
        while pending:
            number = pending.pop()
            if number in self._waiting or len(needed) > _MOST_MOVED or len(self._waiting) > _MOST_NESTED:
                return False
            fresh = {earlier for earlier in self._needs(number) if earlier not in self._placed} - needed
            needed |= fresh
            pending += fresh
        for number in sorted(needed):
            if number not in self._placed:
                self._place(number)
        return True

    def _give_copy(self, reader: int, harmed: list[Access], writer: int) -> bool:
        loads = [access.load for access in harmed if access.load]
        if len(loads) < len(harmed) or not loads[0].value.layout.is_nested:
            return False
        needs, overwrites = self._nodes[reader].origin, self._nodes[writer].origin
        reason = f"{needs.operator} ({needs.source}) needs elements of {loads[0].value}"
        reason += f" that {overwrites.operator} overwrites"
        self._snapshot(reader, loads, writer, reason)
        return True

    def _resolve_own_reads(self, writer: int, home: Value) -> None:
        store = self._nodes[writer]
        if not isinstance(store, Store):
            return
        loads = [load for load in store.loads if self._home.get(load.value) is home and races(store, load, [store])]
        if not loads:
            return
        reason = race_reason(store, loads[0].value)
        only_in_body = set(loads).isdisjoint(loads_in(store.roots()[1:]))
        if only_in_body and hint(iterations(store.loops)) < sum(_evaluations(load) for load in loads):
            self._nodes[writer] = replace(store, body=self._staged(store.body, store, writer, reason))
        elif home.layout.is_nested:
            self._snapshot(writer, loads, writer, reason)

    def _snapshot(self, reader: int, loads: list[Load], writer: int, reason: str) -> None:
        """Make `reader` take these loads from copies made now: of the elements they read, or of whole values."""
        statement = self._nodes[reader]
        assert isinstance(statement, Statement)
        replacements: dict[Expr, Expr] = {}
        for value in dict.fromkeys(load.value for load in loads):
            own = [load for load in loads if load.value is value]
            if sum(map(_evaluations, own)) <= hint(value.elements.layout.numel) and all(
                self._is_ready(reader, each) for each in own
            ):
                replacements |= {load: self._staged(load, statement, writer, reason) for load in own}
                continue
            copy, at = replace(value, name=f"{value}.old{len(self._nodes)}"), axes(value.elements.sizes)
            element = Load.of(value.elements, at)
            whole = Define(result=copy, loops=loops_of(at), address=element.address, body=element, origins=())
            self._insert(whole, writer, reason)
            statement = statement.rewritten(_redirecting(value, copy))
        self._nodes[reader] = statement.rewritten(Rewriter(replace=replacements))

    def _is_ready(self, reader: int, load: Load) -> bool:
        """Whether everything that the load's address and mask depend on exists already."""
        probe = Statement(loops=(), body=load, origins=())
        needed = [self._barrier.get(reader), *(self._producer.get(item) for item in used_by(probe))]
        return all(number is None or number in self._placed for number in needed)

    def _staged(self, body: Expr, user: Statement, writer: int, reason: str) -> Load:
        copy = set_aside(body, user, f"staged{len(self._nodes)}", loads_in([body])[0].value.device)
        self._insert(copy, writer, reason)
        return copy.element

    def _insert(self, copy: Define, writer: int, reason: str) -> None:
        number = len(self._nodes)
        self._nodes.append(replace(copy, origins=(self._nodes[writer].origin,), reason=reason))
        self._register(number)
        self._follows[number] += self._last_barrier
        for load in copy.loads:
            if (home := self._home.get(load.value)) in self._exposed:
                self._exposed[home].append((number, load.value))
        self._placed[number] = None


def _evaluations(load: Load) -> int:
    return hint(iterations(load.loops))


def _redirecting(value: Value, copy: Value) -> Rewriter:
    return Rewriter(
        on_load=lambda load: Load(copy, load.address, load.mask, load.dtype) if load.value is value else load
    )
