"""Reductions and scans along contiguous rows: one pass over a row for each level, while it is in the cache."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ...ir.arithmetic import floordiv, less
from ...ir.expr import Combiner, Expr, uncast, work_of
from ...ir.index import Index, Var
from ...ir.layout import iterations
from ...ir.loops import (
    Accumulate,
    Axis,
    Declare,
    Fold,
    Instruction,
    Kind,
    Local,
    Loop,
    Read,
    Schedule,
    assign,
    loop,
    replaced,
    roots_in,
    whole,
)
from ...ir.traversal import postorder
from ..monoids import fold
from ..rewriting import each_loop, iteration_number, strip_mined
from .sums import GROUP, add_group, are_cheap_sums
from .tasks import outermost
from .vectors import LANES

LONGEST_KEPT_ROW = 1 << 18  # A longer one would not stay in the cache.
_KEPT_WORK = 10
_BLOCK = 1024  # Terms that are summed in their own precision, before the sum moves to a double.
_STRIP = GROUP * LANES


def keep_rows(schedule: Schedule) -> Schedule:
    """Keeps in scratch memory the costly elements that more than one pass over a row needs."""
    rows, columns = outermost(schedule), schedule.kernel.reduction_axes
    place, size = iteration_number(columns), iterations(columns) + 1
    wanted = _worth_keeping([roots_in([node]) for node in rows.body if isinstance(node, Loop)], columns[-1])
    scratch = {node: Local(f"kept{n}", node.dtype, size=size, on_heap=True) for n, node in enumerate(wanted)}
    saved: dict[Expr, Expr] = {}
    body = []
    for node in rows.body:
        if scratch and isinstance(node, Loop):
            fresh = {e: Read(scratch[e], place) for e in postorder(roots_in([node]), saved) if e in scratch}
            node = replace(node, body=replaced([*node.body, *(assign(to, e) for e, to in fresh.items())], saved))
            saved |= fresh
        body.append(node)
    return replace(schedule, body=(*map(Declare, scratch.values()), replace(rows, body=tuple(body))))


def _worth_keeping(passes: Sequence[Sequence[Expr]], inner: Var) -> list[Expr]:
    kept: dict[Expr, None] = {}
    earlier: set[Expr] = set()

    def varying(roots: Iterable[Expr]) -> list[Expr]:
        return [node for node in postorder(roots, kept) if inner in node.loops]

    for roots in passes:
        pending, seen = list(roots), set()
        while pending:
            node = pending.pop()
            if inner in node.loops and node not in seen and node not in kept:
                seen.add(node)
                if node in earlier and work_of(varying([node])) >= _KEPT_WORK:
                    kept[node] = None
                else:
                    pending += node.children
        earlier.update(varying(roots))
    return list(kept)


def distribute_scans(schedule: Schedule) -> Schedule:
    """Gives each scan a loop of its own, through a block of scratch, so that the work around it stays vectorised."""

    def distributed(nest: Loop) -> list[Loop] | None:
        scans = [node for node in nest.body if isinstance(node, Accumulate) and node.is_scan]
        if not scans:
            return None
        blocks, part = _in_blocks(nest.axes[0], "piece")
        body: list[Instruction] = []
        results: dict[Expr, Read] = {}

        def kept(name: str, value: Expr) -> Read:
            slot = Read(Local(f"{name}{len(results)}", value.dtype, size=_BLOCK), part.var - part.start)
            body.append(Declare(slot.local))
            return slot

        for scan in scans:
            (state,), (term,) = scan.state, scan.terms
            # Later loops reuse the term, which they would mostly need as it was before it was widened.
            source = uncast(term)
            if source not in results:
                slot = kept("terms", source)
                body.append(loop(Kind.PARALLEL, part, *replaced([assign(slot, source)], results)))
                results[source] = slot
            step, results[state] = replace(scan, terms=(results[source].to(term.dtype),)), kept("scanned", state)
            body.append(loop(Kind.SEQUENTIAL, part, step, assign(results[state], state)))
        rest = replaced(nest.body[len(scans) :], results)
        kind = Kind.REDUCING if any(isinstance(node, Accumulate) for node in rest) else Kind.PARALLEL
        return [loop(Kind.SEQUENTIAL, blocks, *body, loop(kind, part, *rest))]

    return each_loop(schedule, distributed, Kind.SEQUENTIAL)


def fold_in_blocks(schedule: Schedule) -> Schedule:
    """Splits each reducing loop into blocks. A plain vector loop fills one with terms, which a `Fold` then combines."""
    return each_loop(schedule, _folded, Kind.REDUCING)


def _folded(nest: Loop) -> list[Loop]:
    steps = [node for node in nest.body if isinstance(node, Accumulate)]
    others = [node for node in nest.body if not isinstance(node, Accumulate)]
    blocks, part = _in_blocks(nest.axes[-1], "block")
    arrays = {step.terms[0]: Local(f"terms{n}", step.terms[0].dtype, size=_BLOCK) for n, step in enumerate(steps)}
    body: list[Instruction] = [*map(Declare, arrays.values())]
    filled: Index = 0
    if not less(part.var.extent, _STRIP) and are_cheap_sums(steps, [axis.var for axis in nest.axes]):
        strips = floordiv(part.stop - part.start, _STRIP)
        body.append(_add_strips(arrays, part, strips, others))
        part, filled = replace(part, start=part.start + strips * _STRIP), strips * LANES
    if not filled or part.start != part.stop:
        fills = (assign(Read(array, filled + part.var - part.start), term) for term, array in arrays.items())
        body.append(loop(Kind.PARALLEL, part, *others, *fills))
    count = filled + part.stop - part.start
    lane = Var("lane", _BLOCK)

    def across(combiner: Combiner, terms: Expr) -> Read:
        if not isinstance(terms, Read):
            slot = Read(Local(f"terms{len(body)}", terms.dtype, size=_BLOCK), lane)
            body.extend([Declare(slot.local), loop(Kind.PARALLEL, Axis(lane, 0, count), assign(slot, terms))])
            terms = slot
        result = Local(f"part{len(body)}", terms.dtype)
        body.append(Fold(result, combiner, terms.local, count))
        return Read(result, 0)

    for step in steps:
        parts = fold(step.monoid, [Read(arrays[step.terms[0]], lane), *step.terms[1:]], across)
        body.append(replace(step, terms=parts))
    return [loop(Kind.SEQUENTIAL, [*nest.axes[:-1], *blocks], *body)]


def _add_strips(arrays: Mapping[Expr, Local], part: Axis, strips: Index, others: Sequence[Instruction]) -> Loop:
    """Makes one vector of terms of each of the first strips of `part`, by adding the strip's vectors."""
    strip, lane = Var("strip", _BLOCK // _STRIP), Var("lane", LANES)
    first = part.start + strip * _STRIP + lane
    additions, sums = add_group(list(arrays), Axis(part.var, first, first + _STRIP, LANES), *others)
    fills = (assign(Read(array, strip * LANES + lane), total) for array, total in zip(arrays.values(), sums))
    return loop(Kind.SEQUENTIAL, Axis(strip, 0, strips), loop(Kind.VECTOR, whole([lane]), *additions, *fills))


def _in_blocks(axis: Axis, name: str) -> tuple[list[Axis], Axis]:
    """The loop over the blocks of `axis`, unless there is only one, and the loop within a block."""
    if less(axis.stop - axis.start, _BLOCK + 1):
        return [], axis
    blocks, part = strip_mined(axis, name, _BLOCK)
    return [blocks], part
