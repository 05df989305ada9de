"""The bytes that a strided tensor occupies, and whether two tensors have any in common."""

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

from .compat.tensor_state import hint_of

Axis = tuple[Any, Any]  # A size and a stride: integers, or symbolic ones while tracing.

# Overlap is NP-hard in general. Views of one buffer take a few steps; the rest counts as overlapping.
_SEARCH_STEPS = 20_000


class Footprint(NamedTuple):
    """The addresses `start + sum(index * stride)`. The bytes of one element make the last axis."""

    start: Any
    axes: tuple[Axis, ...]

    @classmethod
    def at(cls, start: Any, sizes: Sequence[Any], strides: Sequence[Any], width: int) -> "Footprint":
        axes = [(size, stride * width) for size, stride in zip(sizes, strides) if not _is(size, 1)]
        return cls(start, (*axes, (width, 1)))

    @classmethod
    def of(cls, tensor: Tensor) -> "Footprint":
        """The tensor's footprint, counted from the beginning of its storage."""
        width = tensor.element_size()
        return cls.at(tensor.storage_offset() * width, tensor.shape, tensor.stride(), width)

    @property
    def length(self) -> Any:
        """The number of bytes from the first to the last, gaps included."""
        return 0 if self._is_empty() else 1 + sum((size - 1) * stride for size, stride in self.axes)

    def ends_within(self, room: int) -> bool:
        return self._is_empty() or guard_or_false(self.start + self.length <= room)

    def same_as(self, other: "Footprint") -> bool:
        """Whether equal indices are known to give equal addresses in both footprints."""
        return len(self.axes) == len(other.axes) and statically_known_true(sym_eq(tuple(self), tuple(other)))

    def is_dense(self) -> bool:
        return len(self._coalesced()) <= 1 and not self.may_overlap_itself()

    def is_broadcast(self) -> bool:
        return any(_is(stride, 0) for _, stride in self.axes)

    def may_overlap_itself(self) -> bool:
        covered = 1
        for size, stride in self._ascending():
            if guard_or_false(stride < covered) and not guard_or_false(size == 1):
                return not self._is_empty()
            covered += (size - 1) * stride
        return False

    def contains(self, other: "Footprint") -> bool:
        """Whether `other` is known to lie inside: its steps are steps along these axes, and stay in bounds."""
        if other._is_empty() or self._is_empty():
            return other._is_empty()
        axes = self._coalesced()[::-1]
        reach = [0] * len(axes)
        for count, step in ((2, other.start - self.start), *other.axes):
            for n, (_, stride) in enumerate(axes):
                reach[n] += (count - 1) * (step // stride)
                step %= stride
        in_bounds = all(guard_or_false(index < size) for index, (size, _) in zip(reach, axes))
        return in_bounds and guard_or_false(other.start >= self.start)

    def in_this_call(self) -> "Footprint":
        """The footprint at the symbols' present values. It is empty if any of them depends on data."""
        start, axes = hint_of(self.start), [(hint_of(size), hint_of(stride)) for size, stride in self.axes]
        known = start is not None and not any(None in axis for axis in axes)
        return Footprint(start, tuple(axes)) if known else Footprint(0, ((0, 1),))

    def overlaps(self, other: "Footprint") -> bool:
        """Whether the two footprints may share a byte. Neither may have symbols."""
        if self._is_empty() or other._is_empty():
            return False
        # Counting the other's indices downwards from its last byte leaves a sum with positive terms only.
        limits = Counter[int]()
        for size, stride in self.axes + other.axes:
            if stride:
                limits[stride] += size - 1
        return _can_add_up(sorted(limits.items(), reverse=True), other.start + other.length - 1 - self.start)

    def _is_empty(self) -> bool:
        return any(guard_or_false(size == 0) for size, _ in self.axes)

    def _ascending(self) -> list[Axis]:
        return sorted(self.axes, key=lambda axis: (_rank(axis[1]), _rank(axis[0])))

    def _coalesced(self) -> list[Axis]:
        """The footprint's axes, merged into as few as possible, the innermost first."""
        axes: list[Axis] = [(1, 1)]
        for size, stride in self._ascending():
            if guard_or_false(stride == axes[-1][0] * axes[-1][1]):
                axes[-1] = (axes[-1][0] * size, axes[-1][1])
            elif not _is(stride, 0):
                axes.append((size, stride))
        return axes


def neighbourhoods(starts: Sequence[int], lengths: Sequence[int]) -> Iterator[list[int]]:
    """The positions of ranges that intersect, directly or by way of others, in groups of two or more."""
    group: list[int] = []
    end = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        if not lengths[position]:
            continue
        if starts[position] >= end:
            if len(group) > 1:
                yield group
            group = []
        group.append(position)
        end = max(end, starts[position] + lengths[position])
    if len(group) > 1:
        yield group


def collisions(footprints: Sequence[Footprint], written: Container[int]) -> Iterator[tuple[int, int]]:
    """Pair each position in `written` with each other position whose footprint shares a byte with it."""
    for group in neighbourhoods([each.start for each in footprints], [each.length for each in footprints]):
        for target in group:
            if target in written:
                yield from ((target, n) for n in group if n != target and footprints[target].overlaps(footprints[n]))


def _can_add_up(terms: Sequence[tuple[int, int]], total: int) -> bool:
    """Whether `total` is a sum of the strides in `terms`, each taken at most as often as its limit."""
    largest_rest, divisor = [0] * (len(terms) + 1), [0] * (len(terms) + 1)
    for n, (stride, limit) in reversed(list(enumerate(terms))):
        largest_rest[n], divisor[n] = largest_rest[n + 1] + stride * limit, math.gcd(divisor[n + 1], stride)
    pending, steps = [(0, total)], 0
    while pending:
        n, rest = pending.pop()
        if rest == 0:
            return True
        if not 0 < rest <= largest_rest[n] or rest % divisor[n]:
            continue
        stride, limit = terms[n]
        counts = range(max(0, -((largest_rest[n + 1] - rest) // stride)), min(limit, rest // stride) + 1)
        steps += len(counts)
        if steps > _SEARCH_STEPS:
            return True
        pending += ((n + 1, rest - count * stride) for count in counts)
    return False


def _is(number: Any, constant: int) -> bool:
    return isinstance(number, int) and number == constant


def _rank(number: Any) -> float:
    hint = hint_of(number)
    return math.inf if hint is None else hint
