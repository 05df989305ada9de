"""The order that memory does not impose: hosts, symbols, effects and barriers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ..ir.index import Symbol, Symbolic
from ..ir.plan import Allocate, Copy, Invoke, Launch, Plan, Work, work_in
from ..ir.program import Call, Output, Program, defined_by, flatten
from ..ir.values import Host, Value, View
from .rejection import Rejection, cite

_Action = Work | Allocate


def check_order(plan: Plan) -> None:
    _check_calls(plan)
    _check_definitions(plan)
    _check_barriers(plan)


def _check_calls(plan: Plan) -> None:
    """Checks that every call runs once, and that those with effects run in the program's order."""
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
    """Checks that hosts and symbols are defined before they are used."""
    program = plan.program
    defined = {*program.symbols, *program.given_hosts}

    def require(items: Iterable[Any], user: _Action | None) -> None:
        for name in _names_in(items):
            if name not in defined:
                raise Rejection(f"{_describe(user) if user else 'the caller'} needs {name} before it is defined")

    for step in _actions(plan):
        require(_ingredients(step), step)
        if isinstance(step, Invoke):
            defined.update(r.item for r in step.call.returns if not isinstance(r.item, View))
    require(program.outputs, None)


def _actions(plan: Plan) -> Iterator[_Action]:
    return (action for step in plan.steps for action in ([step] if isinstance(step, Allocate) else work_in(step)))


def _ingredients(step: _Action) -> Iterable[Any]:
    """What the launcher evaluates for a step."""
    match step:
        case Allocate(buffer):
            return [buffer.first]
        case Launch(kernel):
            return (*kernel.symbols, *(scalar.host for scalar in kernel.scalars))
        case Invoke(call):
            return flatten((call.args, call.kwargs))
        case Copy():
            return [step.value]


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
    """Checks that a step which needs sizes found at run time follows the barriers that may define or check them."""
    follows = _latest_barriers(plan.program)
    passed: set[Call] = set()
    for step in _actions(plan):
        for barrier in (follows.get(node) for node in _nodes_run(step)):
            if barrier and barrier not in passed and _needs_found_size(step, plan.program):
                raise Rejection(f"{_describe(step)} runs before {cite(barrier.origin)}, which settles its sizes")
        if isinstance(step, Invoke):
            passed.add(step.call)


def _needs_found_size(step: _Action, program: Program) -> bool:
    return any(isinstance(name, Symbol) and name not in program.symbols for name in _names_in(_ingredients(step)))


def _latest_barriers(program: Program) -> dict[Call | Value | Host, Call | None]:
    """The barrier that each call, and the definition of each value, follows in the program."""
    follows: dict[Call | Value | Host, Call | None] = {}
    latest = None
    for node in program.nodes:
        follows.update(dict.fromkeys(defined_by(node), latest))
        if isinstance(node, Call):
            follows[node] = latest
            latest = node if node.barrier else latest
    return follows


def _nodes_run(step: _Action) -> list[Call | Value]:
    match step:
        case Allocate(buffer):
            return [buffer.first]
        case Launch(kernel):
            return [store.result for store in kernel.stores]
    return [step.call] if isinstance(step, Invoke) else []


def _describe(step: _Action) -> str:
    return f"the allocation of {step.buffer}" if isinstance(step, Allocate) else cite(step.origin)
