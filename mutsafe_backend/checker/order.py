"""The order that memory does not impose: hosts, symbols, effects and barriers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ..ir.index import Symbol, Symbolic
from ..ir.plan import Copy, Invoke, Launch, Plan, Step
from ..ir.program import Call, Output, Program, flatten
from ..ir.statements import Store
from ..ir.values import Host, Origin, Value, View
from .rejection import Rejection, cite


def check_order(plan: Plan) -> None:
    _check_calls(plan)
    _check_definitions(plan)
    _check_barriers(plan)


def _check_calls(plan: Plan) -> None:
    """Every call runs once, and those with effects run in the program's order."""
    expected = [node for node in plan.program.nodes if isinstance(node, Call)]
    actual = [step.call for step in plan.steps if isinstance(step, Invoke)]
    wanted, runs = Counter(expected), Counter(actual)
    for call in (*expected, *actual):
        if runs[call] != wanted[call]:
            raise Rejection(f"{cite(call.origin)} runs {runs[call]} times, and {wanted[call]} in the program")
    for due, call in zip(*([call for call in calls if call.ordered] for calls in (expected, actual))):
        if call is not due:
            raise Rejection(f"{cite(call.origin)} runs before {cite(due.origin)}, but their effects are ordered")


def _check_definitions(plan: Plan) -> None:
    """Hosts and symbols are defined before they are used."""
    program = plan.program
    defined = {*program.symbols, *(item for item in (*program.inputs, *program.constants) if isinstance(item, Host))}

    def require(items: Iterable[Any], user: str | Origin) -> None:
        for name in _names_in(items):
            if name not in defined:
                raise Rejection(f"{user if isinstance(user, str) else cite(user)} needs {name} before it is defined")

    for step in plan.steps:
        require(_ingredients(step), _origin(step))
        if isinstance(step, Invoke):
            defined.update(r.item for r in step.call.returns if not isinstance(r.item, View))
    require(program.outputs, "the caller")


def _ingredients(step: Step) -> Iterable[Any]:
    """What the launcher evaluates for a step, with the layouts of the buffers that it may have to allocate."""
    match step:
        case Launch(kernel, memory):
            allocated = (memory[store.result].first for store in kernel.stores)
            return (*kernel.symbols, *(scalar.host for scalar in kernel.scalars), *allocated)
        case Invoke(call):
            return flatten((call.args, call.kwargs))
        case Copy():
            return step.value, step.target.first


def _names_in(items: Iterable[Any]) -> Iterator[Host | Symbol]:
    for item in items:
        match item:
            case Host():
                yield item
            case Symbolic():
                yield from (leaf for leaf in item.leaves if isinstance(leaf, Symbol))
            case Output(view):
                yield from _names_in([view])
            case Value(layout=layout) | View(layout=layout):
                yield from _names_in((*layout.sizes, *layout.strides, layout.offset))


def _check_barriers(plan: Plan) -> None:
    """A step that needs sizes found at run time stays after the barriers that may define or check them."""
    follows = _latest_barriers(plan.program)
    passed: set[Call] = set()
    for step in plan.steps:
        for barrier in (follows.get(node) for node in _nodes_run(step)):
            if barrier and barrier not in passed and _needs_found_size(step, plan.program):
                raise Rejection(f"{cite(_origin(step))} runs before {cite(barrier.origin)}, which settles its sizes")
        if isinstance(step, Invoke):
            passed.add(step.call)


def _needs_found_size(step: Step, program: Program) -> bool:
    return any(isinstance(name, Symbol) and name not in program.symbols for name in _names_in(_ingredients(step)))


def _latest_barriers(program: Program) -> dict[Call | Value, Call | None]:
    follows: dict[Call | Value, Call | None] = {}
    latest = None
    for node in program.nodes:
        if isinstance(node, Store):
            follows[node.result] = latest
        elif isinstance(node, Call):
            follows[node] = latest
            latest = node if node.barrier else latest
    return follows


def _nodes_run(step: Step) -> list[Call | Value]:
    if isinstance(step, Launch):
        return [store.result for store in step.kernel.stores]
    return [step.call] if isinstance(step, Invoke) else []


def _origin(step: Step) -> Origin:
    if isinstance(step, Launch):
        return step.kernel.statements[-1].origin
    return step.call.origin if isinstance(step, Invoke) else step.origin
