"""Merges equal computations in the joint graph, so that a value is computed and saved once."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from ...compat.operators import Operator
from ...compat.schemas import written_parameters
from ...compat.tensor_state import storage_keys

aten = torch.ops.aten

# Each of these is the destination of a different operator.
_ALLOCATIONS = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.empty_permuted,
    aten.new_empty,
    aten.new_empty_strided,
)
_UNREPEATABLE = (torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


def merge_common_subexpressions(graph: Graph) -> None:
    """Merge equal pure calls, except those that leave the graph: two equal results are still two tensors."""
    leaving = {key for node in graph.output_node().all_input_nodes for key in storage_keys(node.meta.get("val"))}
    first: dict[Hashable, Node] = {}
    for node in graph.nodes:
        if _is_pure(node) and leaving.isdisjoint(storage_keys(node.meta.get("val"))):
            placement = (node.meta.get("recompute"), node.meta.get("ac_graph_id"), repr(node.meta.get("custom")))
            earlier = first.setdefault((node.target, _key(node.args), _key(node.kwargs), placement), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _is_pure(node: Node) -> bool:
    target = node.target
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    return target is operator.getitem or (
        isinstance(target, Operator)
        and target.namespace == "aten"
        and not written_parameters(target)
        and not any(tag in target.tags for tag in _UNREPEATABLE)
        and target.overloadpacket not in _ALLOCATIONS
    )


def _key(argument: Any) -> Any:
    if isinstance(argument, dict):
        return tuple((name, _key(value)) for name, value in argument.items())
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    if isinstance(argument, Node):
        value = argument.meta.get("val")
        return str(value) if isinstance(value, torch.SymInt) else argument
    return type(argument), repr(argument)  # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
