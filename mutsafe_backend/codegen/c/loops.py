"""C loops: dividing rows into tasks for threads, and the vector loop at the centre of a nest."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...ir.arithmetic import ceildiv, maximum, minimum, nonnegative
from ...ir.expr import Expr, Negative
from ...ir.index import Index, Symbol, Var, hint, stride_along
from ...ir.layout import iterations
from ...ir.traversal import lookups_in, postorder
from .body import Body

GRAIN = 64  # Threads split a vector loop at multiples of this: whole cache lines, even of bytes.
_ENOUGH_TASKS = 64
_MOST_SEGMENTS = 4


@dataclass(frozen=True)
class Span:
    """A part of a loop's range."""

    var: Var
    start: Index
    stop: Index

    @staticmethod
    def whole(var: Var) -> "Span":
        return Span(var, 0, var.extent)


def c_variable(name: str) -> Symbol:
    return Symbol(name, 0, 1)


def loop(body: Body, span: Span, step: int = 1) -> contextlib.AbstractContextManager[None]:
    var, advance = span.var, "++" if step == 1 else f" += {step}"
    return body.block(f"for (i64 {var} = {body.index(span.start)}; {var} < {body.index(span.stop)}; {var}{advance})")


def decode(body: Body, number: str, loops: Sequence[Var]) -> None:
    """Declare the loop variables of the iteration `number` of a nest."""
    for depth, var in enumerate(loops):
        digit = f"quotient({number}, {body.index(iterations(loops[depth + 1 :]))})" if loops[depth + 1 :] else number
        body.line(f"i64 {var} = {f'rest({digit}, {body.index(var.extent)})' if depth else digit};")


class Tasks:
    """The outer loops of a nest, flattened into numbered tasks. A task takes `grain` steps of the innermost loop."""

    def __init__(self, loops: Sequence[Var], grain: int = 1) -> None:
        depth = next((d for d in range(1, len(loops)) if hint(iterations(loops[:d])) >= _ENOUGH_TASKS), len(loops))
        self._outer, self._split, self._inner = loops[: depth - 1], loops[depth - 1 : depth], loops[depth:]
        self._grain = 1 if self._inner else grain
        self._per_outer = ceildiv(iterations(self._split), self._grain)
        self.count = iterations(self._outer) * self._per_outer

    @contextlib.contextmanager
    def spans(self, body: Body, *, extent: str | None = None) -> Iterator[tuple[list[Var], list[Span]]]:
        """Yields the loops that are bound, and what is left to run over. `extent` spells that of the split loop."""
        if not self._split:
            yield [], []
            return
        (var,) = self._split
        with contextlib.ExitStack() as stack:
            first, last = "begin", "end"
            if self._outer:
                count = body.index(self._per_outer)
                stack.enter_context(body.block("for (i64 task = begin, last; task < end;)"))
                body.line(f"i64 outer = quotient(task, {count}), first = task - outer * ({count});")
                body.line(f"last = least({count}, first + end - task), task += last - first;")
                decode(body, "outer", self._outer)
                first, last = "first", "last"
            limit = extent or body.index(var.extent)
            body.line(f"i64 start = {first} * {self._grain}, stop = least({last} * {self._grain}, {limit});")
            yield list(self._outer), [Span(var, c_variable("start"), c_variable("stop")), *map(Span.whole, self._inner)]


@contextlib.contextmanager
def nested(body: Body, bound: Sequence[Var], spans: Sequence[Span], roots: Sequence[Expr]) -> Iterator[list[Var]]:
    """Open these loops, computing each part of `roots` outside all loops that it does not depend on."""
    bound = list(bound)
    with contextlib.ExitStack() as stack:
        body.hoist(roots, bound)
        for span in spans:
            stack.enter_context(loop(body, span))
            bound.append(span.var)
            body.hoist(roots, bound)
        yield bound


def vector_loop(body: Body, span: Span, roots: Sequence[Expr], emit: Callable[[], None]) -> None:
    """A loop of independent iterations. It is cut where a test of its position flips, so no part needs a mask."""
    may_fail = any(check.body in roots for check in body.kernel.checks)
    for segment, outcomes in segments(span, list(postorder(roots, body.known))):
        body.line(f"#pragma omp simd{' reduction(| : failed)' * may_fail}")
        with loop(body, segment):
            body.known.update(outcomes)
            emit()


def segments(span: Span, nodes: Sequence[Expr]) -> list[tuple[Span, dict[Expr, str]]]:
    """The span, cut where a test of position among `nodes` flips, with the tests' outcomes in each part."""
    parts: list[tuple[Index, Index, dict[Expr, str]]] = [(span.start, span.stop, {})]
    for test in nodes:
        if not isinstance(test, Negative) or lookups_in(test.index):
            continue
        slope = stride_along(test.index, span.var)
        if slope not in (1, -1):
            continue
        rest = test.index - slope * span.var
        flip, before, after = (-rest, "1", "0") if slope == 1 else (rest + 1, "0", "1")
        cut = [
            part
            for start, stop, outcomes in parts
            for part in (
                (start, minimum(stop, flip), {**outcomes, test: before}),
                (maximum(start, flip), stop, {**outcomes, test: after}),
            )
            if not nonnegative(part[0] - part[1])
        ]
        parts = cut if len(cut) <= _MOST_SEGMENTS else parts
    return [(Span(span.var, start, stop), outcomes) for start, stop, outcomes in parts]
