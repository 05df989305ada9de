"""Reductions whose rows are neighbours in memory, or very short: each vector lane reduces a row of its own."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from ...ir.arithmetic import floordiv, less, maximum, minimum
from ...ir.expr import Expr, Load, Reduce
from ...ir.index import Index, Var, hint, stride_along
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from ...ir.statements import roots_of
from ...ir.traversal import postorder
from ..emitter import reduction_passes
from .accumulators import GROUP, accumulator_type, add_group, are_cheap_sums, by_level, result, start
from .body import Body
from .loops import GRAIN, Span, Tasks, loop, nested, segments, vector_loop
from .operations import REGISTER_TYPE

_TILE, _SHORT_ROW = 128, 8


def suits(kernel: Kernel) -> bool:
    if kernel.partials or not kernel.parallel_axes:
        return False
    innermost = (kernel.parallel_axes[-1], kernel.reduction_axes[-1])
    full = [load for load in kernel.loads if load.loops.issuperset(innermost)]
    along_rows, along_columns = (sum(stride_along(load.address, var) == 1 for load in full) for var in innermost)
    return along_rows > along_columns or less(iterations(kernel.reduction_axes), _SHORT_ROW)


def side_by_side(body: Body) -> Index:
    kernel = body.kernel
    per_element, per_row = by_level(kernel)
    tasks, first = Tasks(kernel.parallel_axes, GRAIN), Var("tile", kernel.parallel_axes[-1].extent)
    with (
        tasks.spans(body) as (bound, spans),
        nested(body, bound, spans[:-1], roots_of(kernel.statements)),
        loop(body, Span(first, spans[-1].start, spans[-1].stop), _TILE),
    ):
        tile = _Tile(body, Span(kernel.parallel_axes[-1], first, minimum(first + _TILE, spans[-1].stop)))
        for reductions in reduction_passes(kernel):
            tile.reduce(reductions)
        if per_element:
            tile.each_element(roots_of(per_element), lambda: body.execute(per_element))
        if per_row:
            tile.each_row(roots_of(per_row), lambda: body.execute(per_row))
    return tasks.count


class _Tile:
    """Some rows. What belongs to a row, such as a reduction's result, is an array over the tile."""

    def __init__(self, body: Body, lanes: Span) -> None:
        self._body, self._lanes = body, lanes
        self._arrays: dict[Expr, str] = {}

    def reduce(self, reductions: Sequence[Reduce]) -> None:
        body = self._body
        totals = {reduction: self._array(accumulator_type(reduction)) for reduction in reductions}
        terms = [reduction.body for reduction in reductions]

        def clear() -> None:
            for reduction, total in totals.items():
                body.line(f"{total} = {start(reduction)};")

        self.each_row((), clear)
        with self._outer_columns(terms) as bound:
            shared = [node for node in postorder(terms, body.known) if self._lanes.var not in node.loops]
            for columns, outcomes in segments(Span.whole(body.kernel.reduction_axes[-1]), shared):
                with body.assuming(outcomes):
                    self._accumulate(totals, bound, columns)
        for reduction, total in totals.items():
            # One that is the same in all lanes may be needed outside the loop over them.
            is_shared = self._lanes.var not in reduction.loops
            self._arrays[reduction] = result(reduction, f"{total.partition('[')[0]}[0]" if is_shared else total)

    def _accumulate(self, totals: Mapping[Reduce, str], bound: Sequence[Var], columns: Span) -> None:
        body, reductions, var = self._body, list(totals), columns.var
        terms = [reduction.body for reduction in reductions]

        def add_groups() -> None:
            for total, group in zip(totals.values(), add_group(body, reductions, var, "group", 1)):
                body.line(f"{total} += {group};")

        def combine_terms() -> None:
            body.evaluate(terms)
            for reduction, total in totals.items():
                body.line(f"{total} = {reduction.combiner}({total}, {body.known[reduction.body]});")

        rest = columns.start
        if hint(columns.stop - rest) >= 2 * GROUP and are_cheap_sums(reductions, body.known):
            rest += floordiv(maximum(columns.stop - rest, 0), GROUP) * GROUP
            with loop(body, Span(Var("group", var.extent), columns.start, rest), GROUP):
                vector_loop(body, self._lanes, terms, add_groups)
        if rest != columns.stop:
            with nested(body, bound, [Span(var, rest, columns.stop)], terms):
                vector_loop(body, self._lanes, terms, combine_terms)

    def each_row(self, roots: Sequence[Expr], emit: Callable[[], None]) -> None:
        with self._body.assuming(self._arrays):
            vector_loop(self._body, self._lanes, roots, emit)

    def each_element(self, roots: Sequence[Expr], emit: Callable[[], None]) -> None:
        body = self._body
        with (
            self._outer_columns(roots) as bound,
            nested(body, bound, [Span.whole(body.kernel.reduction_axes[-1])], roots),
        ):
            vector_loop(body, self._lanes, roots, emit)

    @contextlib.contextmanager
    def _outer_columns(self, roots: Sequence[Expr]) -> Iterator[list[Var]]:
        """Open all loops over columns but the innermost. Yields the loops that are bound then."""
        body, kernel = self._body, self._body.kernel
        self._precompute(roots)
        outer = list(map(Span.whole, kernel.reduction_axes[:-1]))
        with body.assuming(self._arrays), nested(body, kernel.parallel_axes[:-1], outer, roots) as bound:
            yield bound

    def _precompute(self, roots: Sequence[Expr]) -> None:
        """Give an array to each operand that is the same in all columns."""
        body, rows = self._body, frozenset(self._body.kernel.parallel_axes)
        operands = (
            child for node in postorder(roots, self._arrays) if not node.loops <= rows for child in node.children
        )
        wanted = [node for node in dict.fromkeys(operands) if self._lanes.var in node.loops and node.loops <= rows]
        arrays = {
            node: self._array(REGISTER_TYPE[node.dtype])
            for node in wanted
            if node not in self._arrays and not isinstance(node, Load)
        }

        def fill() -> None:
            body.evaluate(arrays)
            for node, slot in arrays.items():
                body.line(f"{slot} = {body.known[node]};")

        if arrays:
            self.each_row(list(arrays), fill)
            self._arrays.update(arrays)

    def _array(self, kind: str) -> str:
        name = self._body.name("lanes")
        self._body.line(f"{kind} {name}[{_TILE}] __attribute__((aligned(64)));")
        return f"{name}[{self._body.index(self._lanes.var - self._lanes.start)}]"
