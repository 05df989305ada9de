"""Kernels without reductions. Each function writes a kernel's body and returns its number of tasks."""

from collections.abc import Mapping, Sequence

from ...ir.expr import Expr
from ...ir.index import Index, Var, hint, stride_along
from ...ir.kernel import Kernel
from ...ir.statements import Statement, Update, roots_of
from ...ir.traversal import lookups_in
from .body import Body
from .loops import GRAIN, Span, Tasks, c_variable, nested, vector_loop

_WIDE_SLICE = 16


def is_flat(kernel: Kernel) -> bool:
    """Whether the kernel is one plain loop, whose length can be an argument so that all lengths share the code."""
    return len(kernel.parallel_axes) == 1 and not kernel.reduction_axes and not kernel.statements[0].scatters


def elementwise(
    body: Body,
    bound: Sequence[Var],
    spans: Sequence[Span],
    statements: Sequence[Statement],
    spellings: Mapping[Expr, str] | None = None,
) -> None:
    """`spellings` are for expressions that an earlier loop has left in scratch memory."""
    roots = roots_of(statements)
    with body.assuming(spellings or {}), nested(body, bound, spans[:-1], roots):
        if spans:
            vector_loop(body, spans[-1], roots, lambda: body.execute(statements))
        else:
            body.execute(statements)


def pointwise(body: Body) -> Index:
    kernel = body.kernel
    tasks = Tasks(kernel.parallel_axes, GRAIN)
    body.hoist(roots_of(kernel.statements), ())
    with tasks.spans(body, extent="length" if is_flat(kernel) else None) as (bound, spans):
        elementwise(body, bound, spans, kernel.statements)
    return tasks.count


def scatter(body: Body) -> Index:
    """Writes to one address stay on one thread and in order, so sums are deterministic and need no atomics."""
    (update,) = body.kernel.statements
    assert isinstance(update, Update)
    rows, roots = body.kernel.parallel_axes, list(update.roots())
    separating = [var for var in rows if stride_along(update.address, var) not in (0, None)]
    spans = list(map(Span.whole, rows))
    inner = [spans.pop()] if rows and rows[-1] in separating else []
    slices = [at for at in lookups_in(update.address) if inner and rows[-1] not in at.source.loops]
    count: Index = 1
    owned = None
    if spans and rows[0] in separating:
        count, spans[0] = rows[0].extent, Span(rows[0], c_variable("begin"), c_variable("end"))
    elif slices and hint(rows[-1].extent) >= _WIDE_SLICE:
        count, owned = slices[0].extent, slices[0]  # Each thread sees all indices, and takes those in its range.
    with nested(body, (), spans, roots) as bound:
        if owned:
            body.line(
                f"if ({body.index(owned)} < begin || {body.index(owned)} >= end) {'continue' if spans else 'return 0'};"
            )
        elementwise(body, bound, inner, [update])
    return count
