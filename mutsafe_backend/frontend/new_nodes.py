"""Adds calls to a traced graph, each with the fake value that later stages expect."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ..compat.aot import fake_mode_for
from ..compat.fakes import fake_execution

aten = torch.ops.aten


def add_call(graph: Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A new node at the graph's insertion point, or just the number if the call gives a constant."""
    values, keywords = map_arg((args, kwargs), lambda node: node.meta["val"])
    with fake_execution(fake_mode_for(*values)):
        value = target(*values, **keywords)
    if isinstance(value, int):
        return value
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = value
    if trace := next(filter(None, (each.meta.get("stack_trace") for each in node.all_input_nodes)), None):
        node.meta["stack_trace"] = trace
    return node


def add_layout_of(tensor: Node) -> tuple[list[Any], list[Any]]:
    """A tensor's sizes and strides, as arguments for other nodes."""
    dims = range(tensor.meta["val"].dim())
    sizes = [add_call(tensor.graph, aten.sym_size.int, tensor, dim) for dim in dims]
    return sizes, [add_call(tensor.graph, aten.sym_stride.int, tensor, dim) for dim in dims]


def replace_argument(user: Node, old: Node, new: Any) -> None:
    """Like `replace_input_with`, where `new` may be a constant."""
    user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: new if node is old else node)
