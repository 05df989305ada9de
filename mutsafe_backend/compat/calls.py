"""Names the calls in Dynamo's graph, which still uses torch's Python interface and Dynamo's wrappers for NumPy."""

from typing import Any

from torch._dynamo.utils import (
    numpy_attr_wrapper,
    numpy_method_wrapper,
    numpy_operator_wrapper,
    numpy_to_tensor_wrapper,
)
from torch.fx import GraphModule, Node

from .operators import Operator
from .tensor_state import StorageKey, storage_keys

_NUMPY_WRAPPERS = (numpy_method_wrapper, numpy_operator_wrapper, numpy_to_tensor_wrapper)


def call_name(node: Node) -> str:
    """The name of the method or function, without namespace or overload. Empty if the node is no call."""
    if node.op == "call_method":
        return str(node.target)
    if is_numpy_call(node):
        name: str = getattr(node.target, "__name__", "")
        return "getattr" if node.target is numpy_attr_wrapper else name.removeprefix("wrapped_")
    target = node.target.overloadpacket if isinstance(node.target, Operator) else node.target
    return getattr(target, "__name__", "") if node.op == "call_function" else ""


def is_numpy_call(node: Node) -> bool:
    """Whether the node is one of the wrappers into which Dynamo turns NumPy's functions, methods and attributes."""
    return node.target is numpy_attr_wrapper or isinstance(node.target, _NUMPY_WRAPPERS)


def nested_nodes(module: GraphModule) -> list[Node]:
    """The nodes of a graph and of all its subgraphs."""
    return [node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]


def example_of(node: Node) -> Any:
    """The fake value that Dynamo has noted on a node, if any."""
    return node.meta.get("example_value")


def traced_storages(node: Node) -> list[StorageKey | None]:
    """The fake storages of a node's value, whether Dynamo or `make_fx` made the graph."""
    return storage_keys(node.meta.get("example_value", node.meta.get("val")))
