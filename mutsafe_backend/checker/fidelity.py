"""A spot check that kernels run the program's statements.

Fusion renames, splits and merges loops, but the last iteration stays the last. So there, and at typical
sizes, a fused statement touches the same elements as its original. A difference proves the kernel wrong.
Agreement does not prove it right: that it computes what its statements do is trusted.

Where short loops were written out, the last iteration runs several of the original's. Their addresses tell which.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

from ..ir.arithmetic import substitute
from ..ir.expr import TRUE, Expr, Load, Op, as_index
from ..ir.index import Index, Lookup, Var, hint, leaves_of, stride_along
from ..ir.layout import iterations
from ..ir.plan import Launch, Plan
from ..ir.statements import Check, Define, Partial, Statement, Store, Update
from ..ir.traversal import lookups_in
from ..ir.values import Origin, Value
from .rejection import Rejection, cite

_CHOICES = ("where", "and", "or")
_Point = dict[Var, int]  # An iteration. The loops that it leaves out are at their ends.


def check_fidelity(plan: Plan) -> None:
    stores = {node.result: node for node in plan.program.nodes if isinstance(node, Store)}
    checks: defaultdict[tuple[Origin, str], list[Check]] = defaultdict(list)
    for node in plan.program.nodes:
        if isinstance(node, Check):
            checks[node.origin, node.message].append(node)

    for kernel in (work.kernel for work in plan.work if isinstance(work, Launch)):
        loaded, is_unrolled = {load.value for load in kernel.loads}, kernel.is_unrolled
        for store in kernel.stores:
            if store.result not in stores or not _agrees(store, stores[store.result], stores, loaded, is_unrolled):
                raise Rejection(f"{kernel.name} does not compute {store.result} as {cite(store.origin)} does")
        for check in kernel.checks:
            pending = checks[check.origin, check.message]
            original = next((each for each in pending if _agrees(check, each, stores, loaded, is_unrolled)), None)
            if original is None:
                raise Rejection(f"{kernel.name} does not check {check.message!r} as {cite(check.origin)} does")
            pending.remove(original)

    for (origin, message), pending in checks.items():
        if pending:
            raise Rejection(f"no kernel makes the check {message!r} of {cite(origin)}")


def _agrees(
    fused: Statement, original: Statement, stores: Mapping[Value, Store], loaded: Container[Value], is_unrolled: bool
) -> bool:
    points = _points_of(original, fused) if is_unrolled else [{}]
    sources, expected = _reached([(original, point) for point in points or [{}]], stores, loaded, is_unrolled)
    if any(hint(var.extent) < 1 for source in sources for var in (*source.loops, *source.reduced)):
        return True  # There is no last iteration.
    actual = {_element(load.value, load.address) for load in fused.loads}
    if not points:
        return _effect(fused) == _effect(original) and {value for value, _ in actual} <= {v for v, _ in expected}
    choices = sum(_is_conditional(node) for source in sources for node in source.nodes)
    may_lose_loads = choices > (0 if is_unrolled else sum(map(_is_conditional, fused.nodes)))
    return _effect(fused) == _effect(original) and (actual <= expected if may_lose_loads else actual == expected)


def _points_of(original: Statement, fused: Statement) -> list[_Point]:
    """The iterations of `original` that `fused` runs last. None are known for a check or a scatter."""
    if not isinstance(original, Store) or not isinstance(fused, Store) or lookups_in(original.address):
        return []
    return [_point_at(original, hint(address)) for address in fused.addresses]


def _point_at(store: Store, address: int) -> _Point:
    """The iteration of a store that writes this address. A loop that the address ignores stays at its end."""
    steps = {var: hint(stride_along(store.address, var) or 1) or 1 for var in store.loops}
    steps = {var: step for var, step in steps.items() if var in leaves_of(store.address)}
    point = {var: 0 if step > 0 else hint(var.extent) - 1 for var, step in steps.items()}  # The lowest address.
    rest = address - hint(substitute(store.address, point))
    for var in sorted(steps, key=lambda var: (-abs(steps[var]), -hint(var.extent))):
        count, rest = divmod(rest, abs(steps[var]))
        point[var] += count if steps[var] > 0 else -count
    return point


def _reached(
    pending: list[tuple[Statement, _Point]], stores: Mapping[Value, Store], loaded: Container[Value], is_unrolled: bool
) -> tuple[set[Statement], set[tuple[Value, int]]]:
    """The statements that a kernel computes for these iterations, and the elements that it loads for them."""
    elements: set[tuple[Value, int]] = set()
    forwarded: set[tuple[Value, int]] = set()
    for statement, point in pending:
        for load in statement.loads:
            element, source = _element(load.value, load.address, point), stores.get(load.value)
            if load.value in loaded or not isinstance(source, Define):
                elements.add(element)
            elif element not in forwarded:
                forwarded.add(element)
                pending.append((source, _point_at(source, element[1]) if is_unrolled else {}))
                if not is_unrolled and element != _element(source.result, source.address):
                    elements.add(element)
    return {statement for statement, _ in pending}, elements


def _is_conditional(node: Expr) -> bool:
    """Whether simplifying the node could drop one of its operands."""
    return node.mask is not TRUE if isinstance(node, Load) else isinstance(node, Op) and node.name in _CHOICES


def _effect(statement: Statement) -> tuple[Any, ...]:
    effect: tuple[Any, ...] = (type(statement), statement.body.dtype)
    if isinstance(statement, Store):
        effect += (_element(statement.result, statement.address), hint(iterations(statement.loops)))
    if isinstance(statement, Update):
        effect += (statement.destination, statement.combiner)
    if isinstance(statement, Partial):
        effect += (statement.run, statement.combiner)
    return effect


def _element(value: Value, address: Index, point: _Point | None = None) -> tuple[Value, int]:
    # A lookup of a computed position may have been replaced by that position.
    positions: dict[Var | Lookup, Index] = {
        lookup: index for lookup in lookups_in(address) if (index := as_index(lookup.source)) is not None
    }
    return value, hint(substitute(substitute(address, positions), point or {}))
