"""Loop-invariant code motion."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..ir.expr import Const, Expr
from ..ir.index import Atom
from ..ir.loops import Bind, Block, Compound, Instruction, Let, Loop, Read, Schedule, assigned_in, roots_in, walk
from ..ir.traversal import postorder


def hoist_invariants(schedule: Schedule) -> Schedule:
    """Gives each axis a loop of its own, and computes before a loop what is the same in all its iterations."""
    return replace(schedule, body=tuple(_hoisted(schedule.body, set())))


def _hoisted(body: Iterable[Instruction], known: set[Expr]) -> Iterator[Instruction]:
    for node in body:
        if isinstance(node, Loop) and not node.axes:
            yield from _hoisted(node.body, known)
            continue
        if isinstance(node, Loop):
            if len(node.axes) > 1:
                node = replace(node, axes=node.axes[:1], body=(replace(node, axes=node.axes[1:]),))
            if parts := invariant_parts(node, known):
                known = known.union(parts)
                yield Let(parts)
        yield replace(node, body=tuple(_hoisted(node.body, known))) if isinstance(node, Compound) else node


def invariant_parts(loop: Loop, known: set[Expr]) -> tuple[Expr, ...]:
    """The largest expressions in `loop` that do not change while it runs, but for those that are `known`."""
    bound, assigned, roots = bound_in([loop]), assigned_in([loop]), roots_in([loop])
    varying: set[Expr] = set()
    parts = dict.fromkeys(roots)
    for node in postorder(roots, known):
        is_assigned = isinstance(node, Read) and node.local in assigned
        if is_assigned or not (bound.isdisjoint(node.loops) and varying.isdisjoint(node.children)):
            varying.add(node)
            parts.update(dict.fromkeys(node.children))
    return tuple(part for part in parts if part not in varying and part not in known and not isinstance(part, Const))


def bound_in(body: Iterable[Instruction]) -> set[Atom]:
    """The names of indices that these instructions introduce."""
    bound: set[Atom] = set()
    for node in walk(body):
        if isinstance(node, Loop):
            bound.update(axis.var for axis in node.axes)
        elif isinstance(node, Block | Bind):
            bound.add(node.var if isinstance(node, Block) else node.name)
    return bound
