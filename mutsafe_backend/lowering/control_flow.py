"""Higher-order operators whose subgraphs are compiled, as plain Python around the compiled bodies."""

from collections.abc import Callable, Sequence
from typing import Any

Body = Callable[[list[Any]], Sequence[Any]]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if predicate else if_false)(list(operands))


def _while_loop(condition: Body, body: Body, carried: Sequence[Any], captured: Sequence[Any]) -> Sequence[Any]:
    state = initial = tuple(carried)
    while condition([*state, *captured])[0]:
        state = tuple(body([*state, *captured]))
    # Results are new tensors, even of a loop that never ran.
    return [item.clone() if state is initial and hasattr(item, "clone") else item for item in state]


def _invoke_subgraph(body: Body, identifier: str, *operands: Any) -> Sequence[Any]:
    return body(list(operands))


RUNNERS: dict[str, Callable[..., Any]] = {"cond": _cond, "while_loop": _while_loop, "invoke_subgraph": _invoke_subgraph}
