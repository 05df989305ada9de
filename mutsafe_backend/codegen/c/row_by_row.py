"""Reductions along contiguous rows: one pass over the row for each level, while it is in the cache."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from ...ir.arithmetic import ceildiv, floordiv, less, minimum
from ...ir.expr import Expr, Reduce, identity
from ...ir.index import Index, Var, hint
from ...ir.layout import iterations
from ...ir.statements import roots_of
from ..emitter import reduction_passes
from .accumulators import GROUP, accumulator_type, add_group, are_cheap_sums, by_level, result, start
from .body import Body, partial_offset
from .elementwise import elementwise
from .kept_row import KeptRow
from .loops import Span, Tasks, decode, loop, nested, vector_loop
from .operations import REGISTER_TYPE, literal

_BLOCK = 1024  # Terms that are summed in their own precision, before the sum moves to a double.
_LANES = 16  # Floats in the widest vector.
_STRIP = GROUP * _LANES


def row_by_row(body: Body) -> Index:
    kernel = body.kernel
    passes, (per_element, per_row) = reduction_passes(kernel), by_level(kernel)
    columns = list(map(Span.whole, kernel.reduction_axes))
    kept = KeptRow(body, [[reduction.body for reduction in each] for each in passes] + [roots_of(per_element)])
    roots = roots_of(kernel.statements)
    with _runs(body) if kernel.partials else _rows(body, roots) as count:
        for reductions in passes:
            _reduce_row(body, reductions, kept)
        if per_element:
            elementwise(body, kernel.parallel_axes, columns, per_element, kept.available)
        body.execute(per_row)
    kept.release()
    return count


@contextlib.contextmanager
def _rows(body: Body, roots: Sequence[Expr]) -> Iterator[Index]:
    tasks = Tasks(body.kernel.parallel_axes)
    with tasks.spans(body) as (bound, spans), nested(body, bound, spans, roots):
        yield tasks.count


@contextlib.contextmanager
def _runs(body: Body) -> Iterator[Index]:
    kernel = body.kernel
    length, rows = kernel.partials[0].run, iterations(kernel.parallel_axes)
    with body.block("for (i64 run = begin; run < end; run++)"):
        with nested(body, (), list(map(Span.whole, kernel.reduction_axes)), ()):
            for partial in kernel.partials:
                target = body.element(partial.result, partial.address + partial_offset(partial), partial.body)
                body.line(f"{target} = {literal(identity(partial.combiner, partial.body.dtype))};")
        with body.block(
            f"for (i64 row = run * {length}; row < least((run + 1) * {length}, {body.index(rows)}); row++)"
        ):
            decode(body, "row", kernel.parallel_axes)
            body.hoist(roots_of(kernel.statements), kernel.parallel_axes)
            yield ceildiv(rows, length)


def _reduce_row(body: Body, reductions: Sequence[Reduce], kept: KeptRow) -> None:
    """One pass over a row. A plain vector loop fills a block of terms, which a tuned routine then folds."""
    *outer, inner = body.kernel.reduction_axes
    totals = {reduction: body.name("total") for reduction in reductions}
    roots = [reduction.body for reduction in reductions]
    for reduction, total in totals.items():
        body.line(f"{accumulator_type(reduction)} {total} = {start(reduction)};")
    with contextlib.ExitStack() as stack:
        stack.enter_context(body.assuming(kept.available))
        stack.enter_context(nested(body, body.kernel.parallel_axes, list(map(Span.whole, outer)), roots))
        span = Span.whole(inner)
        if not less(inner.extent, _BLOCK + 1):
            block = Var("block", inner.extent)
            stack.enter_context(loop(body, Span.whole(block), _BLOCK))
            span = Span(inner, block, minimum(block + _BLOCK, inner.extent))
        for reduction, total in totals.items():
            body.line(f"{REGISTER_TYPE[reduction.dtype]} {total}_terms[{_BLOCK}] __attribute__((aligned(64)));")
        filled: Index = 0
        if hint(inner.extent) >= _STRIP and are_cheap_sums(reductions, body.known):
            strips = floordiv(span.stop - span.start, _STRIP)
            _fill_with_groups(body, totals, span, strips, kept)
            span, filled = Span(inner, span.start + strips * _STRIP, span.stop), strips * _LANES

        def fill() -> None:
            body.evaluate(roots)
            kept.save_new()
            for reduction, total in totals.items():
                body.line(f"{total}_terms[{body.index(filled + inner - span.start)}] = {body.known[reduction.body]};")

        if not filled or span.start != span.stop:
            vector_loop(body, span, roots, fill)
        for reduction, total in totals.items():
            kind, count = REGISTER_TYPE[reduction.dtype], body.index(filled + span.stop - span.start)
            body.declare(f"FOLD({reduction.combiner}, {kind})")
            body.line(
                f"{kind} {total}_part = fold_{reduction.combiner}_{kind}({total}_terms, {count}, {start(reduction)});"
            )
            body.line(f"{total} = {reduction.combiner}({total}, {total}_part);")
    kept.finish_pass()
    body.known.update({reduction: result(reduction, total) for reduction, total in totals.items()})


def _fill_with_groups(body: Body, totals: Mapping[Reduce, str], span: Span, strips: Index, kept: KeptRow) -> None:
    """Make one vector of terms of each of the span's first strips, by adding the strip's vectors."""
    strip, lane = Var("strip", strips), Var("lane", _LANES)

    def fill() -> None:
        first = body.index(span.start + strip * _STRIP + lane)
        for total, group in zip(totals.values(), add_group(body, list(totals), span.var, first, _LANES, kept.save_new)):
            body.line(f"{total}_terms[{body.index(strip * _LANES + lane)}] = {group};")

    with loop(body, Span.whole(strip)):
        vector_loop(body, Span.whole(lane), [reduction.body for reduction in totals], fill)
