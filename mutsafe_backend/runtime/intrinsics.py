"""The functions and the exception of our own that a plan may name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[[list[Any]], Sequence[Any]]


class BadIndexError(IndexError, RuntimeError):
    """The error for a bad index in the operators where eager raises one or the other, depending on the shapes."""


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if predicate else if_false)(list(operands))


def while_loop(condition: Body, body: Body, carried: Sequence[Any], captured: Sequence[Any]) -> Sequence[Any]:
    state = initial = tuple(carried)
    while condition([*state, *captured])[0]:
        state = tuple(body([*state, *captured]))
    # Results are new tensors, even of a loop that never ran.
    return [item.clone() if state is initial and hasattr(item, "clone") else item for item in state]


def scan(body: Body, carried: Sequence[Any], scanned: Sequence[Any], captured: Sequence[Any]) -> Sequence[Any]:
    """Runs `body` on each row of `scanned`, which has at least one. Its first results are carried, the rest stacked."""
    rows = []
    for operands in zip(*(tensor.unbind() for tensor in scanned)):
        results = body([*carried, *operands, *captured])
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *(None if column[0] is None else torch.stack(column) for column in zip(*rows))]


def map_rows(body: Body, mapped: Sequence[Any], captured: Sequence[Any]) -> Sequence[Any]:
    return scan(body, (), mapped, captured)


def invoke_subgraph(body: Body, identifier: str, *operands: Any) -> Sequence[Any]:
    return body(list(operands))


# What runs each higher-order operator whose subgraphs are compiled.
CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "map_impl": map_rows,
    "invoke_subgraph": invoke_subgraph,
}


def onednn_product(*operands: torch.Tensor) -> torch.Tensor:
    """`mm` of two dense float32 matrices on a CPU, or `addmm` with a row before them. Nothing is kept packed."""
    *bias, left, right = operands
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), bias[0] if bias else None, "none", [], "")


def call_method(name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def real_offset(offset: int, traced_start: int, tensor: torch.Tensor) -> int:
    """A traced storage offset, moved by as much as `tensor` has moved in its storage since tracing."""
    return offset - traced_start + int(tensor.storage_offset())
