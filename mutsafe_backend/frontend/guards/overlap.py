"""The overlap guard: checks on every call that no input which a graph writes shares a byte with another."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from ...compat.tensor_state import FakeTensor, inner_tensors, is_wrapper
from ...footprint import Footprint, collisions, neighbourhoods
from ...runtime.memory import address_reader
from ...runtime.picker import picker

# The positions of a written input and of another that it overlaps.
Overlap = tuple[int, int]


class OverlapGuard:
    """Finds overlapping inputs by address, since one storage often holds many inputs and two can share memory."""

    def __init__(self, examples: Sequence[Any], written: Collection[int]) -> None:
        """Prepare for calls like `examples`, which have symbols for the sizes and strides that may change."""
        tensors = [(position, tensor) for position, each in enumerate(examples) for tensor in inner_tensors(each)]
        self._positions = [position for position, _ in tensors]
        self._written = [position in written for position in self._positions]
        self._lengths = [Footprint.of(tensor).length for _, tensor in tensors]
        self._changing = [
            n
            for n, (position, _) in enumerate(tensors)
            if not isinstance(self._lengths[n], int) or is_wrapper(examples[position])
        ]
        self._tensors = _unwrap if any(map(is_wrapper, examples)) else picker(self._positions)
        self._addresses, self._last_disjoint = address_reader(), b""

    @property
    def can_fail(self) -> bool:
        return len(self._positions) > 1 and any(self._written)

    def overlaps(self, arguments: Sequence[Any]) -> Sequence[Overlap]:
        tensors = self._tensors(arguments)
        if type(tensors[0]) is FakeTensor:  # DDP makes one call while it compiles, to learn the results' layouts.
            return ()
        packed = self._addresses(*tensors)
        if packed == self._last_disjoint:
            return ()
        starts = memoryview(packed).cast("q").tolist()
        lengths = self._lengths
        if self._changing:
            lengths = lengths.copy()
            for n in self._changing:
                tensor = tensors[n]
                lengths[n] = tensor.nbytes if tensor.is_contiguous() else Footprint.of(tensor).length
        found: list[Overlap] = []
        for group in neighbourhoods(starts, lengths):
            if any(self._written[n] for n in group):
                found += self._overlaps_among(group, tensors, starts)
        if not found and not self._changing:
            self._last_disjoint = packed
        return found

    def _overlaps_among(self, group: list[int], tensors: Sequence[Tensor], starts: list[int]) -> list[Overlap]:
        first = starts[group[0]]
        layouts = tuple((starts[n] - first, tensors[n].shape, tensors[n].stride(), tensors[n].itemsize) for n in group)
        pairs = ((group[a], group[b]) for a, b in _collisions(layouts, tuple(self._written[n] for n in group)))
        # Meta tensors all claim to lie at address zero.
        real = ((a, b) for a, b in pairs if tensors[a].device == tensors[b].device and not tensors[a].is_meta)
        return [(self._positions[a], self._positions[b]) for a, b in real]


def _unwrap(arguments: Sequence[Any]) -> list[Tensor]:
    return [tensor for argument in arguments for tensor in inner_tensors(argument)]


@functools.lru_cache(maxsize=256)  # Interleaved views lie the same way on each call, wherever their buffer is.
def _collisions(layouts: tuple[tuple[Any, ...], ...], written: tuple[bool, ...]) -> list[tuple[int, int]]:
    footprints = [Footprint.at(*layout) for layout in layouts]
    return list(collisions(footprints, {n for n, is_written in enumerate(written) if is_written}))
