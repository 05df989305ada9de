"""Simplifying statements once they are inlined: their masks, their divisions and their loops."""

from dataclasses import replace

from ..ir.arithmetic import in_range
from ..ir.expr import TRUE, Load, Op
from ..ir.index import is_wrapped
from ..ir.program import Program
from ..ir.statements import Define, Statement, Store, Update
from ..ir.traversal import Rewriter, loads_in
from ..machine import Machines
from .loops import coalescing, outermost_first, substituted, without_divisions


def simplify(program: Program, machines: Machines) -> Program:
    nodes = (_simplified(node, program) if isinstance(node, Statement) else node for node in program.nodes)
    return replace(program, nodes=tuple(nodes))


def _simplified(statement: Statement, program: Program) -> Statement:
    has_ranges = any(is_wrapped(index) for node in statement.nodes for index in node.indices())
    if has_ranges or any(load.mask is not TRUE for load in statement.loads):
        statement = statement.rewritten(Rewriter(unwrap=True, on_load=_unmasked_if_safe))
    if statement.attends:
        return statement
    statement = _with_mask(without_divisions(statement), program)
    nests = [("i", statement.axes), ("r", statement.reduced)]
    merging = coalescing([statement], *((prefix, outermost_first(loops, [statement])) for prefix, loops in nests))
    return substituted([statement], merging)[0] if 0 in merging.values() else statement


def _unmasked_if_safe(load: Load) -> Load:
    elements = load.value.elements
    is_inside = load.dtype == elements.dtype and in_range(load.address, elements.layout.end)
    return Load(load.value, load.address, TRUE, load.dtype) if is_inside else load


def _with_mask(statement: Statement, program: Program) -> Statement:
    """Turns `x[i] = where(c, v, x[i])` into a masked update, which writes only where `c` holds."""
    body = statement.body
    if not (isinstance(statement, Store) and isinstance(body, Op) and body.name == "where"):
        return statement
    condition, new, old = body.args
    if not isinstance(old, Load) or old.address != statement.address or old.dtype != old.value.dtype:
        return statement
    if not loads_in([condition]):  # A test of positions is peeled off, and a plain store can be forwarded.
        return statement
    if isinstance(statement, Update) and old.value is statement.destination and not statement.scatters:
        return replace(statement, body=new, mask=statement.mask & condition)
    if isinstance(statement, Define) and program.obligations.get(old.value) is statement.result:
        shared = {name: getattr(statement, name) for name in ("result", "loops", "address", "origins")}
        return Update(body=new, mask=condition, destination=old.value, **shared)
    return statement
