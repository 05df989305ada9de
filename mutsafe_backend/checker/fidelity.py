"""A spot check that kernels run the program's statements.

Fusion renames, splits and merges loops, but the last iteration stays the last. So there, and at typical
sizes, a fused statement touches the same elements as its original. A difference proves the kernel wrong.
Agreement does not prove it right: that it computes what its statements do is trusted. Where a kernel writes out
short loops, an iteration touches more elements than the original's, so only the values that it loads are compared.
"""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

from ..ir.arithmetic import substitute
from ..ir.expr import TRUE, Expr, Load, Op, as_index
from ..ir.index import Index, Lookup, Var, hint
from ..ir.layout import iterations
from ..ir.plan import Launch, Plan
from ..ir.statements import Check, Define, Partial, Statement, Store, Update
from ..ir.traversal import lookups_in
from ..ir.values import Origin, Value
from .rejection import Rejection, cite

_CHOICES = ("where", "and", "or")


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
    sources = _with_forwarded(original, stores, loaded)
    if any(hint(var.extent) < 1 for source in sources for var in (*source.loops, *source.reduced)):
        return True  # There is no last iteration.
    forwarded = {_element(source.result, source.address) for source in sources[1:] if isinstance(source, Store)}
    expected = {_element(load.value, load.address) for source in sources for load in source.loads} - forwarded
    actual = {_element(load.value, load.address) for load in fused.loads}
    if is_unrolled:
        return _effect(fused) == _effect(original) and {value for value, _ in actual} <= {v for v, _ in expected}
    may_lose_loads = any(_is_conditional(node) for source in sources for node in source.nodes)
    return _effect(fused) == _effect(original) and (actual <= expected if may_lose_loads else actual == expected)


def _with_forwarded(statement: Statement, stores: Mapping[Value, Store], loaded: Container[Value]) -> list[Statement]:
    """The statement, and then the definitions of the values that its kernel computes rather than loads."""
    sources, seen = [statement], set()
    for source in sources:
        for value in (load.value for load in source.loads):
            if value not in loaded and value not in seen and isinstance(stores.get(value), Define):
                seen.add(value)
                sources.append(stores[value])
    return sources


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


def _element(value: Value, address: Index) -> tuple[Value, int]:
    # A lookup of a computed position may have been replaced by that position.
    positions: dict[Var | Lookup, Index] = {
        lookup: index for lookup in lookups_in(address) if (index := as_index(lookup.source)) is not None
    }
    return value, hint(substitute(address, positions))
