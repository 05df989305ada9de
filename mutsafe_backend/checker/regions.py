"""Sets of bytes, and proofs about them.

Every predicate answers True only for what holds at all sizes; False means "not proven".
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import permutations

from ..ir.arithmetic import Range, bounds, exact_quotient, floordiv, less, nonnegative
from ..ir.index import Index, Lookup, Mod, Monomial, Var, by_varying_part, leaves_of, product
from ..ir.layout import Layout

_remember = functools.lru_cache(maxsize=1 << 12)


@dataclass(frozen=True, eq=False)
class Region:
    """Every byte address that is a sum of one multiple of each stride, taken from that stride's range.

    A range includes both ends, and None stands for no limit. The offset and the width of an element are
    the range of stride 1. So column 1 of a 3 by 5 float32 matrix is `{20: (0, 40), 1: (4, 7)}`.
    """

    ranges: Mapping[Index, Range | None]

    def __or__(self, other: Region) -> Region:
        """A region that includes both."""
        strides = {**self.ranges, **other.ranges}
        return Region({s: _enclosing(self.ranges.get(s, (0, 0)), other.ranges.get(s, (0, 0))) for s in strides})


@_remember
def region_of(address: Index, width: int) -> Region:
    """The bytes of the elements at `address`, over all iterations and whatever its lookups find."""
    terms = by_varying_part(address * width)
    offset = terms.pop((), 0)
    ranges: dict[Index, Range | None] = {1: (offset, offset + width - 1)}
    for digit, coefficient in terms.items():
        stride = -coefficient if nonnegative(-coefficient) else coefficient
        ranges[stride] = _sum((ranges.get(stride, (0, 0)), bounds(coefficient * product(digit))))
    return Region(ranges)


def disjoint(a: Region, b: Region) -> bool:
    moduli = (stride for stride in {**a.ranges, **b.ranges} if stride != 1)
    return _apart(_hull(a), _hull(b)) or any(_apart_modulo(_hull(a, m), _hull(b, m), m) for m in moduli)


@_remember
def _hull(region: Region, modulus: Index = 0) -> Range | None:
    """The least and the greatest address, leaving out the strides that are multiples of `modulus`."""
    return _sum(reach for stride, reach in region.ranges.items() if exact_quotient(stride, modulus) is None)


def _apart(a: Range | None, b: Range | None) -> bool:
    return a is not None and b is not None and (less(a[1], b[0]) or less(b[1], a[0]))


def _apart_modulo(a: Range | None, b: Range | None, modulus: Index) -> bool:
    """Whether all distances from `a` to `b` lie strictly between two neighbouring multiples of `modulus`."""
    if a is None or b is None:
        return False
    nearest, farthest = b[0] - a[1], b[1] - a[0]

    def lies_after(multiple: Index) -> bool:
        return less(multiple * modulus, nearest) and less(farthest, (multiple + 1) * modulus)

    # Division only guesses which multiple it is. The comparisons are the proof.
    periods = floordiv(b[0], modulus) - floordiv(a[0], modulus)
    return lies_after(periods) or lies_after(periods - 1) or lies_after(floordiv(nearest, modulus))


def _sum(ranges: Iterable[Range | None]) -> Range | None:
    low: Index = 0
    high: Index = 0
    for reach in ranges:
        if reach is None:
            return None
        low, high = low + reach[0], high + reach[1]
    return low, high


def _enclosing(a: Range | None, b: Range | None) -> Range | None:
    if a is None or b is None:
        return None
    low = next((x for x, y in permutations((a[0], b[0])) if nonnegative(y - x)), None)
    high = next((x for x, y in permutations((a[1], b[1])) if nonnegative(x - y)), None)
    return None if low is None or high is None else (low, high)


@_remember
def injective(address: Index, loops: tuple[Var, ...]) -> bool:
    """Whether no two iterations of `loops` have the same address.

    The address is read as a number with mixed bases. A digit whose stride exceeds all that the others can
    add up to can be read off and removed, and in the end every loop must have been read off.
    """
    strides = {digit: stride for digit, stride in by_varying_part(address).items() if _moves(digit)}
    unread = {(var,) for var in loops if var.extent != 1}
    while unread:
        leading = next((digit for digit in strides if _leads(digit, strides)), None)
        if leading is None:
            return False
        del strides[leading]
        unread -= {leading}
    return True


def _moves(digit: Monomial) -> bool:
    leaves = leaves_of(product(digit))
    return any(isinstance(leaf, Var) or (isinstance(leaf, Lookup) and leaf.source.loops) for leaf in leaves)


def _leads(digit: Monomial, strides: Mapping[Monomial, Index]) -> bool:
    rest = _sum(bounds(stride * product(other)) for other, stride in strides.items() if other != digit)
    return rest is not None and any(less(rest[1] - rest[0], sign * strides[digit]) for sign in (1, -1))


def meet_within(loaded: Index, stored: Index, axis: Var, lag: int) -> bool:
    """Whether the two addresses are equal only in iterations of `axis` that are at most `lag` apart, as on a circle.

    Each is a row's number times one stride, plus a rest. Rows that lie further apart than the rests can make up
    for have no address in common.
    """
    stride = by_varying_part(stored).get((axis,), 0)
    rows: dict[Index, int] = {axis: 0}  # What may number the row of the load, and how far that is from `axis`.
    for atom in (atom for digit in by_varying_part(loaded) for atom in digit):
        if isinstance(atom, Mod) and atom.right == axis.extent:
            shifts = (atom.left - axis - turns * axis.extent for turns in (0, 1))
            rows[atom] = min((abs(shift) for shift in shifts if isinstance(shift, int)), default=lag + 1)

    def is_proved_by(row: Index, distance: int) -> bool:
        rests = loaded - stride * row, stride * axis - stored
        spread, limit = _sum(map(bounds, rests)), (lag - distance + 1) * stride
        return spread is not None and less(-limit, spread[0]) and less(spread[1], limit)

    return less(0, stride) and any(is_proved_by(row, distance) for row, distance in rows.items())


def ends_within(inner: Layout, outer: Layout) -> bool:
    """Whether memory that was allocated for `outer` has room for `inner`."""
    # An empty layout gets no memory, whatever its `end` comes to.
    allocated = less(0, outer.numel) or nonnegative(outer.numel - inner.numel)
    return allocated and nonnegative(outer.end - inner.end)


def lies_among(inner: Layout, outer: Layout) -> bool:
    """Whether every element of `inner` is at the address of an element of `outer`."""
    runs = _runs(outer)
    if inner.offset == outer.offset and _runs(inner) == runs:
        return True
    gapless = [stride for _, stride in runs.elements()] in ([], [1])
    return gapless and nonnegative(inner.offset - outer.offset) and ends_within(inner, outer)


def _runs(layout: Layout) -> Counter[tuple[Index, Index]]:
    """Sizes and strides in no order, with each dimension that continues another joined to it."""
    runs = [(size, stride) for size, stride in zip(layout.sizes, layout.strides) if size != 1]
    while pair := next(((a, b) for a, b in permutations(runs, 2) if a[0] * a[1] == b[1]), None):
        inner, outer = pair
        runs.remove(inner)
        runs.remove(outer)
        runs.append((inner[0] * outer[0], inner[1]))
    return Counter(runs)
