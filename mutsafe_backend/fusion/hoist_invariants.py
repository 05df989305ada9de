"""Computing once what a statement's outer loops would compute again and again.

An emitter hoists what the inner loops leave alone. It cannot hoist what only they change, such as the
inverse deviation of each channel in a channels-last norm.
"""

from collections.abc import Iterator
from dataclasses import replace

from ..ir.expr import Attend, Expr, Product, Reduce, work_of
from ..ir.index import estimator
from ..ir.layout import iterations
from ..ir.program import Node, Program
from ..ir.statements import Define, Store
from ..ir.traversal import Rewriter, postorder
from ..machine import Machine, Machines
from .loops import all_loops, loop_order, set_aside

_LEAST_REPEATS, _LEAST_ITERATIONS = 16, 1 << 14


def hoist_invariants(program: Program, machines: Machines) -> Program:
    return replace(program, nodes=tuple(part for node in program.nodes for part in _hoisted(node, machines)))


def _hoisted(node: Node, machines: Machines) -> list[Node]:
    if not isinstance(node, Store) or isinstance(node.body, Attend | Product):  # Their schedules stage operands.
        return [node]
    parts: dict[Expr, Define] = {}
    for part in _repeated_parts(node, machines(node.result.device)):
        parts[part] = set_aside(part, node, f"{node.result}.invariant{len(parts)}", node.result.device)
    if not parts:
        return [node]
    loads: dict[Expr, Expr] = {part: define.element for part, define in parts.items()}
    return [*parts.values(), replace(node, body=Rewriter(replace=loads).expr(node.body))]


def _repeated_parts(store: Store, machine: Machine) -> Iterator[Expr]:
    loops = all_loops([store])
    typical = estimator(iterations(loops))
    count = typical(iterations(loops))
    if len(loops) < 2 or count < _LEAST_ITERATIONS:
        return
    inner = next((var for var in loop_order(store)[::-1] if typical(var.extent) > machine.short_inner_loop), None)
    pending, seen = [store.body], set()
    while pending:
        node = pending.pop()
        if node in seen or not (inner in node.loops or isinstance(node, Reduce)):
            continue
        seen.add(node)
        if isinstance(node, Reduce) or typical(iterations(node.loops)) * _LEAST_REPEATS > count:
            pending += node.operands()
        elif work_of(each for each in postorder([node]) if inner in each.loops) >= machine.repeated_work:
            yield node
