"""Making one pass of a chain of slice updates that covers most of a tensor, such as the terms of a curl.

Each element then takes the last update whose box it lies in. Schedules peel those tests off, or unroll them.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..ir.arithmetic import in_range, less, mod, within
from ..ir.expr import TRUE, Expr, Load, all_of, const, is_inside, where
from ..ir.index import Index, Var, hint, variables, varies
from ..ir.layout import axes, iterations, loops_of
from ..ir.program import EMPTY, Call, Node, Program, Readers, producers_of, readers_in
from ..ir.statements import Define, Update, origins_of
from ..ir.traversal import Rewriter, guarded, lookups_in, postorder
from ..ir.values import Value
from ..machine import Machines
from .inline import with_replaced
from .short_loops import is_long, is_short

_MOST = 3 / 4  # The share of a tensor, or of a dimension, from which a pass over all of it costs no more.
_MOST_UPDATES, _MOST_NODES = 32, 1000

_Box = list[tuple[Index, Var | None]]  # For each dimension, where an update starts and the loop that runs along it.


def merge_updates(program: Program, machines: Machines) -> Program:
    boxes = {node: box for node in program.nodes if isinstance(node, Update) and (box := _box_of(node))}
    if not boxes:
        return program
    producers, readers = producers_of(program.nodes), readers_in(program)
    chains: dict[Value, _Chain] = {}  # By their last value.
    replacements: dict[Node, list[Node]] = {}
    for update, box in boxes.items():
        old = update.destination
        if _is_empty(producers.get(old)):
            replacements |= _periodic(update, box, readers)
        if update in replacements:
            continue
        is_next = old in chains and readers[old] == {update} and chains[old].takes(update)
        chains[update.result] = chains.pop(old) if is_next else _Chain(old, producers.get(old))
        chains[update.result].add(update, box)
    for chain in chains.values():
        if chain.pays(program.obligations, readers):
            replacements |= {update: [] for update in chain.updates}
            replacements[chain.updates[-1]] = [chain.merged()]
    return with_replaced(program, replacements, machines)


def _box_of(update: Update) -> _Box | None:
    """The box that an update writes, if testing for it is cheap."""
    elements = update.result.elements
    if update.scatters or update.body.dtype != elements.dtype or not elements.layout.is_nested:
        return None
    if not is_long(iterations(update.loops)):
        return None
    box: _Box = []
    innermost = elements.layout.dims_outermost_first()[-1]
    for dim, (coordinate, size) in enumerate(zip(elements.layout.coordinates(update.address), elements.sizes)):
        var = next(iter(variables(coordinate)), None)
        start, length = (coordinate - var, var.extent) if var else (coordinate, 1)
        # A vector loop is cut into a few segments, but an outer loop only has its borders set apart.
        is_cheap = is_short(size) or hint(length) >= hint(size) * (1 - _MOST if dim == innermost else _MOST)
        if varies(start) or not is_cheap or not in_range(coordinate, size):
            return None
        box.append((start, var))
    loops = [var for _, var in box if var]
    return box if len(loops) == len(set(loops)) == len(update.loops) else None


def _is_empty(node: Node | None) -> bool:
    return isinstance(node, Call) and node.function == EMPTY


def _periodic(first: Update, box: _Box, readers: Readers) -> dict[Node, list[Node]]:
    """Replacements for circular padding: the middle of an empty tensor is written, and then copied to its borders.

    Each copy moves elements by a whole period, so every element that is specified is that of the periodic extension.
    """
    layout, periods = first.result.elements.layout, [var.extent if var else 0 for _, var in box]

    def next_copy(old: Value) -> Update | None:
        node, *others = readers[old]
        if others or not isinstance(node, Update) or node.scatters or not isinstance(load := node.body, Load):
            return None
        moves = (to - origin for to, origin in zip(*map(layout.coordinates, (node.address, load.address))))
        is_own = node.destination is old and load == Load(old, load.address, TRUE, first.body.dtype)
        return node if is_own and all(move in (0, n, -n) for move, n in zip(moves, periods)) else None

    chain = [first]
    while copy := next_copy(chain[-1].result):
        chain.append(copy)
    if len(chain) == 1 or first.mask is not TRUE or not all(less(0, var.extent) for var in first.loops):
        return {}
    at = axes(layout.sizes)
    body = Rewriter({var: mod(i - start, var.extent) for i, (start, var) in zip(at, box) if var}).expr(first.body)
    whole = Define(
        result=chain[-1].result, loops=loops_of(at), address=layout.address(at), body=body, origins=first.origins
    )
    return {**{update: [] for update in chain}, chain[-1]: [whole]}


class _Chain:
    """Updates that build on each other, and an element of each value that they make."""

    def __init__(self, first: Value, producer: Node | None) -> None:
        self.updates: list[Update] = []
        self._first, self._layout, self._at = first, first.elements.layout, axes(first.elements.sizes)
        self._is_empty = _is_empty(producer)
        self._is_computed = isinstance(producer, Define) and not (producer.reduced or producer.scanned)
        self._bodies: dict[Value, Expr] = {
            first: const(0, first.elements.dtype) if self._is_empty else Load.of(first.elements, self._at)
        }

    def takes(self, update: Update) -> bool:
        nodes = sum(1 for _ in postorder([self._bodies[update.destination], *update.roots()]))
        return len(self.updates) < _MOST_UPDATES and nodes <= _MOST_NODES and not self._shifts(update)

    def _shifts(self, update: Update) -> bool:
        """Whether it reads the tensor anywhere but where it writes, short dimensions aside."""
        layout = self._layout
        own = layout.coordinates(update.address)
        return any(
            load.dtype != update.body.dtype
            or lookups_in(load.address)
            or any(a != b and not is_short(n) for a, b, n in zip(layout.coordinates(load.address), own, layout.sizes))
            for load in update.loads
            if load.value in self._bodies
        )

    def add(self, update: Update, box: _Box) -> None:
        def earlier(load: Load) -> Expr:
            if load.value is self._first or load.value not in self._bodies:
                return load
            pairs = zip(self._at, self._layout.coordinates(load.address))
            loops = {var: coordinate for var, coordinate in pairs if isinstance(var, Var)}
            return guarded(Rewriter(loops).expr(self._bodies[load.value]), load.mask)

        places = [(i - start, var) for i, (start, var) in zip(self._at, box)]
        inside = all_of(is_inside(place, var.extent if var else 1) for place, var in places)
        moved = Rewriter({var: within(place, var.extent) for place, var in places if var})
        expanding = Rewriter(on_load=earlier)
        body, mask = (guarded(moved.expr(expanding.expr(part)), inside) for part in (update.body, update.mask))
        self._bodies[update.result] = where(inside & mask, body, self._bodies[update.destination])
        self.updates.append(update)

    def pays(self, obligations: Mapping[Value, Value], readers: Readers) -> bool:
        first = self.updates[0]
        shares = [hint(iterations(update.loops)) / max(hint(self._layout.numel), 1) for update in self.updates]
        if self._shifts(first):
            # A stencil over the whole tensor can share its kernel with what writes another input, as in leapfrog.
            others = (load.value for load in first.loads if load.value is not self._first)
            return shares[0] >= _MOST and self._first in obligations and any(value in obligations for value in others)
        saves_a_pass = len(self.updates) > 1 or (self._is_computed and readers[self._first] == {first})
        return saves_a_pass and sum(shares) >= _MOST

    def merged(self) -> Define | Update:
        result = self.updates[-1].result
        origins = origins_of(self.updates)
        loops, address, body = loops_of(self._at), self._layout.address(self._at), self._bodies[result]
        if self._is_empty or self._is_computed:
            return Define(result=result, loops=loops, address=address, body=body, origins=origins)
        return Update(result=result, destination=self._first, loops=loops, address=address, body=body, origins=origins)
