"""Cutting loops where their positions behave differently, so that the long parts have no masks and no wrapping."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ...ir.arithmetic import bounds, floordiv, maximum, minimum, nonnegative, substitute
from ...ir.expr import FALSE, TRUE, Expr, Negative, all_of
from ...ir.index import Binary, Index, Min, Mod, Var, atoms_of, hint, leaves_of, stride_along, varies
from ...ir.loops import Axis, Body, Instruction, Kind, Loop, Schedule, replaced, rewritten, roots_in, when
from ...ir.traversal import Rewriter, lookups_in, postorder
from ..hoisting import bound_in
from ..rewriting import each_loop

_MOST_SEGMENTS, _MOST_CUTS = 5, 40
_BORDER = 8  # Iterations below which a segment is not worth vectorising.


def peel_borders(schedule: Schedule) -> Schedule:
    """Cuts a vector loop, or a reducing loop around one, where a test flips or an index wraps or is clamped.

    It comes after hoisting, because a load that has lost its mask must not leave a segment that may be empty.
    """
    nodes = schedule.kernel.nodes
    has_borders = any(isinstance(node, Negative) or any(map(_kinks, node.indices())) for node in nodes)
    return each_loop(schedule, _peeled, Kind.VECTOR, Kind.REDUCING) if has_borders else schedule


def _peeled(nest: Loop) -> list[Instruction] | None:
    if any(isinstance(node, Loop) and node.kind is Kind.REDUCING for node in nest.body):
        return None
    usual = _usual_outcomes(nest)
    if not usual:
        return _segments(nest)
    # A row on the border keeps its masks. The others, which are most, lose them.
    is_usual = all_of(test if outcome is TRUE else ~test for test, outcome in usual.items())
    return [*when(is_usual, *_segments(replace(nest, body=replaced(nest.body, usual)))), *when(~is_usual, nest)]


def _usual_outcomes(nest: Loop) -> dict[Expr, Expr]:
    """The tests of outer loops that come out the same way but for a thin border."""
    inner, usual = bound_in([nest]), dict[Expr, Expr]()
    for test in postorder(roots_in(nest.body)) if nest.kind is Kind.VECTOR else ():
        if isinstance(test, Negative) and inner.isdisjoint(test.loops) and not lookups_in(test.index):
            low, high = map(hint, bounds(test.index) or (0, 0))
            if len(test.loops) == 1 and 4 * min(-low, high + 1) < high - low:
                usual[test] = TRUE if -low > high else FALSE
    return usual


@dataclass(frozen=True)
class _Segment:
    """A range of a loop, and what its tests and its nonlinear indices come to there."""

    start: Index
    stop: Index
    tests: Mapping[Expr, Expr]
    indices: Mapping[Index, Index]

    @property
    def is_border(self) -> bool:
        length = self.stop - self.start
        return not varies(length) and nonnegative(_BORDER - 1 - length)

    def joined(self, later: _Segment) -> _Segment:
        tests = {test: outcome for test, outcome in self.tests.items() if later.tests.get(test) is outcome}
        indices = {old: new if later.indices[old] == new else old for old, new in self.indices.items()}
        # At small sizes either may be empty, and then stops before it starts.
        return _Segment(minimum(self.start, later.start), maximum(self.stop, later.stop), tests, indices)

    def halves(self, index: Index, var: Var) -> list[tuple[_Segment, bool]] | None:
        """The parts in which `index` is negative or is not, in order, if it moves by even steps."""
        slope = None if lookups_in(index) else stride_along(index, var)
        if not isinstance(slope, int) or not slope:
            return None
        rest = index - slope * var
        flip = floordiv(slope - 1 - rest, slope) if slope > 0 else floordiv(rest, -slope) + 1
        before, after = replace(self, stop=minimum(self.stop, flip)), replace(self, start=maximum(self.start, flip))
        parts = (before, slope > 0), (after, slope < 0)
        return [(part, is_negative) for part, is_negative in parts if not nonnegative(part.start - part.stop)]


def _segments(nest: Loop) -> list[Instruction]:
    (axis,), inner = nest.axes, bound_in(nest.body)
    nodes = [node for node in postorder(roots_in(nest.body)) if axis.var in node.loops]
    segments = [_Segment(0, axis.var.extent, {}, {i: i for node in nodes for i in node.indices() if _kinks(i)})]
    for test in nodes:
        if isinstance(test, Negative) and inner.isdisjoint(leaves_of(test.index)):
            segments = _cut_by_test(segments, test, axis.var)
    return [
        replace(nest, axes=(_clipped(axis, segment),), body=_specialized(nest.body, segment))
        for segment in _with_joined_borders(_straightened(segments, axis.var))
    ]


def _clipped(axis: Axis, segment: _Segment) -> Axis:
    start = axis.start if segment.start == 0 else maximum(axis.start, segment.start)
    return Axis(axis.var, start, axis.stop if segment.stop == axis.var.extent else minimum(axis.stop, segment.stop))


def _are_few(segments: list[_Segment]) -> bool:
    return 0 < len(segments) <= _MOST_CUTS and len(_with_joined_borders(segments)) <= _MOST_SEGMENTS


def _cut_by_test(segments: list[_Segment], test: Negative, var: Var) -> list[_Segment]:
    cut = []
    for segment in segments:
        if (halves := segment.halves(test.index, var)) is None:
            return segments
        cut += [replace(part, tests={**part.tests, test: TRUE if holds else FALSE}) for part, holds in halves]
    return cut if _are_few(cut) else segments


def _straightened(segments: list[_Segment], var: Var) -> list[_Segment]:
    """The segments, cut until no index in them wraps or is clamped."""
    done: list[_Segment] = []
    pending = segments[::-1]
    while pending and len(done) + len(pending) <= _MOST_CUTS:
        segment = pending.pop()
        cuts = (_cut_at(atom, segment, var) for index in segment.indices.values() for atom in _kinks(index))
        if (parts := next((each for each in cuts if each is not None), None)) is None:
            done.append(segment)
        else:
            pending += parts[::-1]
    return done if not pending and _are_few(done) else segments


def _cut_at(atom: Binary, segment: _Segment, var: Var) -> list[_Segment] | None:
    """The parts of a segment on either side of where `atom` bends, in each of which it is a linear index."""
    left, right = atom.left, atom.right
    if any(isinstance(leaf, Var) and leaf is not var for leaf in atom.leaves):
        return None
    if isinstance(atom, Min):
        test, below, above = left - right, left, right
    elif nonnegative(left) and nonnegative(2 * right - 1 - left):
        test, below, above = left - right, left, left - right
    elif nonnegative(left + right) and nonnegative(right - 1 - left):
        test, below, above = left, left + right, left
    else:
        return None
    if (halves := segment.halves(test, var)) is None:
        return None
    values = [(part, {atom: below if is_negative else above}) for part, is_negative in halves]
    return [
        replace(part, indices={old: substitute(new, value) for old, new in part.indices.items()})
        for part, value in values
    ]


def _kinks(index: Index) -> list[Binary]:
    """The remainders and minima in an index that vary, inner ones first."""
    return [atom for atom in atoms_of(index) if isinstance(atom, Mod | Min) and atom.varies]


def _with_joined_borders(segments: Iterable[_Segment]) -> list[_Segment]:
    """Neighbouring borders as one loop, which decides for each element. That bounds the length of the code."""
    runs = ((is_border, list(run)) for is_border, run in itertools.groupby(segments, lambda each: each.is_border))
    return [
        each for is_border, run in runs for each in ([functools.reduce(_Segment.joined, run)] if is_border else run)
    ]


def _specialized(body: Body, segment: _Segment) -> Body:
    return rewritten(body, _Straightening(segment))


class _Straightening(Rewriter):
    """Puts in what a segment knows."""

    def __init__(self, segment: _Segment) -> None:
        super().__init__(replace=segment.tests, on_load=lambda load: load)
        self._indices = segment.indices

    def index(self, index: Index) -> Index:
        return super().index(self._indices.get(index, index))
