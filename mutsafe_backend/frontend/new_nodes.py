"""Adds calls to a traced graph, each with the fake value that later stages expect."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ..compat.aot import fake_mode_for
from ..compat.fakes import fake_execution
from ..compat.symbols import expression_of, in_python_operators

aten = torch.ops.aten


def after_inputs(graph: Graph) -> AbstractContextManager[Any]:
    """A context in which new nodes go right after the graph's placeholders."""
    return graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder"))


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


def integer_inputs(graph: Graph) -> dict[Any, Node]:
    """The graph's first input for each symbolic integer."""
    return {expression_of(node.meta.get("val")): node for node in reversed(graph.find_nodes(op="placeholder"))}


def add_size(graph: Graph, size: Any, integers: Mapping[Any, Node]) -> Any:
    """A size as a function of the graph's `integers`, so that no tensor is kept for it. None if it is no such one."""
    return in_python_operators(size, integers, functools.partial(add_call, graph))


def add_empty(graph: Graph, like: torch.Tensor, integers: Mapping[Any, Node]) -> Node | None:
    """A new tensor in the layout of a fake one, if its sizes follow from the graph's `integers`."""
    sizes, strides = ([add_size(graph, size, integers) for size in each] for each in (like.shape, like.stride()))
    if None in sizes or None in strides:
        return None
    return add_call(graph, aten.empty_strided.default, sizes, strides, dtype=like.dtype, device=like.device)


def replace_argument(user: Node, old: Node, new: Any) -> None:
    """Like `replace_input_with`, where `new` may be a constant."""
    user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: new if node is old else node)
