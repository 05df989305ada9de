"""A kernel's plain loops, from which every schedule starts.

    parallel rows:
        declare the state of each reduction
        reducing columns: accumulate     # One loop for each level of reductions.
        parallel columns: perform the statements of an element
        perform the statements of a row

A loop over the columns that needs a scan is sequential, and carries that scan's state too.
"""

from collections.abc import Sequence

from ..ir.expr import Expr, Reduce, Scan, identity
from ..ir.kernel import Kernel
from ..ir.loops import (
    Accumulate,
    Assert,
    Declare,
    Instruction,
    Kind,
    Local,
    Perform,
    Read,
    Schedule,
    loop,
    replaced,
    roots_in,
    whole,
)
from ..ir.statements import Check, Statement
from ..ir.traversal import Rewriter, postorder


def with_forward_scans(kernel: Kernel) -> Kernel:
    """The kernel with its reduction axis reversed, if its scans run from the end. Only they care about the order."""
    if not kernel.scans or kernel.scans[0].step in kernel.reduction_axes:
        return kernel
    (var,) = kernel.reduction_axes
    return kernel.rewritten(Rewriter({var: var.extent - 1 - var}))


def plain_loops(kernel: Kernel) -> Schedule:
    assert all((scan.step,) == kernel.reduction_axes for scan in kernel.scans), kernel.name
    rows, levels = kernel.parallel_axes, _levels(kernel)
    reductions = [reduction for level in levels for reduction in level]
    totals = {each: Read(Local(f"total{n}", each.dtype, rows), 0) for n, each in enumerate(reductions)}
    body: list[Instruction] = [Declare(totals[each].local, identity(each.combiner, each.dtype)) for each in reductions]
    for level in levels:
        body += _over_columns(kernel, Kind.REDUCING, [Accumulate(r.combiner, (totals[r],), (r.body,)) for r in level])
    statements = [_numbered(statement, kernel) for statement in kernel.statements]
    if per_element := tuple(statement for statement in statements if not set(statement.loops) <= set(rows)):
        body += _over_columns(kernel, Kind.PARALLEL, [Perform(per_element)])
    if per_row := tuple(statement for statement in statements if statement not in per_element):
        body.append(Perform(per_row))
    return Schedule(kernel, (loop(Kind.PARALLEL, whole(rows), *replaced(body, dict(totals.items()))),))


def _levels(kernel: Kernel) -> list[list[Reduce]]:
    """The kernel's reductions, grouped so that each group needs only the results of earlier ones."""
    depth: dict[Expr, int] = {}
    levels: list[list[Reduce]] = []
    for node in kernel.nodes if kernel.reduction_axes else ():
        depth[node] = max((depth[child] for child in node.children), default=0)
        if isinstance(node, Reduce):
            if depth[node] == len(levels):
                levels.append([])
            levels[depth[node]].append(node)
            depth[node] += 1
    return levels


def _over_columns(kernel: Kernel, kind: Kind, body: Sequence[Instruction]) -> list[Instruction]:
    columns = whole(kernel.reduction_axes)
    known: dict[Expr, Expr] = {node: node for node in kernel.nodes if isinstance(node, Reduce)}  # By earlier loops.
    scans = [node for node in postorder(roots_in(body), known) if isinstance(node, Scan)] if kernel.scans else []
    declarations, steps = [], []
    for number, scan in enumerate(scans):
        known[scan] = state = Read(Local(f"running{number}", scan.dtype, kernel.axes), 0)
        declarations.append(Declare(state.local, identity(scan.combiner, scan.dtype)))
        steps.append(Accumulate(scan.combiner, (state,), (scan.body,), is_scan=True))
    if not scans:
        return [loop(kind, columns, *body)]
    return [*declarations, loop(Kind.SEQUENTIAL, columns, *replaced([*steps, *body], known))]


def _numbered(statement: Statement, kernel: Kernel) -> Statement:
    if not isinstance(statement, Check):
        return statement
    number, message = kernel.checks.index(statement), statement.message
    return Assert(loops=statement.loops, body=statement.body, origins=statement.origins, number=number, message=message)
