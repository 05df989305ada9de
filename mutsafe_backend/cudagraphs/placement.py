"""Which inputs a graph uses where they lie, and which it takes through buffers of its own.

Nothing is marked. An input is pinned, so that a graph holds its address and serves only calls that pass it there,
until it is seen to keep moving. Then it is staged, if the copy costs less than a replay saves.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from ..footprint import Footprint
from ..runtime.picker import picker
from .interface import Interface

_RECENT_CALLS = 8  # An input that moves twice within so many calls is moving. A new request's cache moves once.
_REMEMBERED_KEYS = 1024


class Placement:
    """One choice of inputs to stage. Calls that agree in the other addresses can share a graph."""

    def __init__(self, tensors: Sequence[int], staged: Collection[int]) -> None:
        self.staged = tuple(sorted(staged))
        self._pinned = picker([n for n, position in enumerate(tensors) if position not in staged])

    def key(self, addresses: tuple[int, ...]) -> Hashable:
        return self.staged, self._pinned(addresses)


class Whereabouts:
    """Where the inputs have been, in calls of one signature."""

    def __init__(self, interface: Interface, operands: Sequence[Any], is_lent: Callable[[Tensor], bool]) -> None:
        self.spare_bytes = 0  # So many may be copied on each call.
        self._interface, self._is_lent = interface, is_lent
        self._positions = [position for position in interface.reached if operands[position].numel()]
        self._tensors = picker(self._positions)
        self._calls = 0
        self._addresses = self._previous = self._locate(operands)
        self._moved_at: dict[int, int] = {}
        self._moving: set[int] = set()
        self._seen: set[int] = set()
        # To be tried in order. The first leaves caches and parameters where they lie, however they take turns.
        self.placements = [Placement(self._positions, ())]

    def note_call(self, operands: Sequence[Any]) -> tuple[int, ...]:
        """Returns the addresses of the call's tensors whose elements are used."""
        self._calls += 1
        self._previous, self._addresses = self._addresses, self._locate(operands)
        # What forward saves comes to rest once forward is captured.
        if lent := {n for n in self._moving if self._is_lent(operands[n])}:
            self._place(self._moving - lent, operands)
        return self._addresses

    def note_moves(self, operands: Sequence[Any]) -> None:
        """Learn from the latest call, which no capture of the first placement fitted."""
        changed = itertools.compress(self._positions, map(operator.ne, self._previous, self._addresses))
        moved = [n for n in changed if not self._is_lent(operands[n])]
        again = {n for n in moved if n in self._moved_at and self._calls - self._moved_at[n] <= _RECENT_CALLS}
        self._moved_at |= dict.fromkeys(moved, self._calls)
        if not again <= self._moving:
            self._place(self._moving | again, operands)

    def has_recurred(self, placement: Placement) -> bool:
        """Whether an earlier call had the pinned inputs where the latest has them, so that more are likely to."""
        key = placement.key(self._addresses)
        if hash(key) in self._seen or key == placement.key(self._previous):
            return True
        if len(self._seen) >= _REMEMBERED_KEYS:
            self._seen.clear()
        self._seen.update((hash(key), hash(placement.key(self._previous))))
        return False

    def _place(self, moving: set[int], operands: Sequence[Any]) -> None:
        self._moving = moving
        resident = {n for n in moving if n in self._interface.written or isinstance(operands[n], nn.Parameter)}
        choices = (self._affordable(each, operands) for each in (moving - resident, moving))
        self.placements = [Placement(self._positions, staged) for staged in dict.fromkeys(choices)]

    def _locate(self, operands: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(Tensor.data_ptr, self._tensors(operands)))

    def _affordable(self, positions: set[int], operands: Sequence[Any]) -> frozenset[int]:
        """As many of these inputs as can be staged, the smallest first."""
        costs = sorted((cost, n) for n in positions if (cost := self._cost(n, operands[n])) is not None)
        totals = itertools.accumulate(cost for cost, _ in costs)
        return frozenset(n for (_, n), total in zip(costs, totals) if total <= self.spare_bytes)

    def _cost(self, position: int, tensor: Tensor) -> int | None:
        """The bytes that staging an input copies on each call. None if it cannot be staged."""
        interface, footprint = self._interface, Footprint.of(tensor)
        if position in interface.immovable or tensor.device != interface.device or tensor.is_conj() or tensor.is_neg():
            return None
        if interface.needs_its_alignment(position, tensor):
            return None
        if position not in interface.written:
            return int(footprint.length)
        # Its gaps would be copied back too, over whatever another input has been given there.
        return 2 * int(footprint.length) if footprint.is_dense() else None
