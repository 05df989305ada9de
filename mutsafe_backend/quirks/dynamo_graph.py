"""Fixes that rewrite Dynamo's graph, or the body of a higher-order operator, before AOTAutograd traces it."""

import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols, guard_scalar

from ..compat.aot import editable_copy
from ..compat.calls import example_of, nested_nodes, traced_storages
from ..compat.dynamo import enter_inference_mode, exit_inference_mode, set_grad_enabled
from ..compat.tensor_state import StorageKey

_SHIFTS = {
    **dict.fromkeys((operator.lshift, operator.ilshift), operator.mul),
    **dict.fromkeys((operator.rshift, operator.irshift), operator.floordiv),
}
_WHOLE_DIVISIONS = (operator.mod, operator.imod, operator.floordiv, operator.ifloordiv)


def _dropouts(module: GraphModule) -> Iterator[tuple[Node, dict[str, Any]]]:
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.dropout):
        yield node, {"training": True, **dict(zip(("input", "p", "training", "inplace"), node.args)), **node.kwargs}


def remove_idle_dropout(module: GraphModule) -> None:
    for node, named in _dropouts(module):
        if named["training"] is False or named.get("p") == 0:
            node.replace_all_uses_with(named["input"])
            module.graph.erase_node(node)


def replace_total_dropout(module: GraphModule) -> None:
    for node, named in _dropouts(module):
        if named["training"] is not False and named.get("p") == 1 and not named.get("inplace"):
            node.target, node.args, node.kwargs = torch.mul, (named["input"], 0), {}


def replace_long_shifts(module: GraphModule) -> None:
    """Turn a shift of a symbolic integer by 63 bits or more into a product or a floor division."""
    for node in nested_nodes(module):
        if node.target in _SHIFTS and isinstance(example_of(node), torch.SymInt):
            number, bits = node.args
            if isinstance(bits, int) and 2**bits > sys.maxsize:
                node.target, node.args = _SHIFTS[node.target], (number, 2**bits)


def specialize_float_remainders(module: GraphModule) -> None:
    """Have Python compute `%` and `//` of float arguments while tracing, behind a guard on their values."""
    for node in list(nested_nodes(module)):
        if node.target in _WHOLE_DIVISIONS and isinstance(example_of(node), torch.SymFloat):
            numbers = [each.meta["example_value"] for each in node.all_input_nodes]
            if not free_unbacked_symbols(numbers) and not any(each.is_integer for each in free_symbols(numbers)):
                with node.graph.inserting_before(node):
                    node.args = tuple(node.graph.call_function(guard_scalar, (each,)) for each in node.args)


def replace_inference_mode(module: GraphModule) -> None:
    """Turn the graph's own `inference_mode` blocks into `no_grad` blocks."""
    enabled, inside, before = torch.is_grad_enabled(), False, {}
    for node in module.graph.nodes:
        if node.target is enter_inference_mode:
            before[node] = enabled, inside
            enabled, inside = not node.args[0], node.args[0]
        elif node.target is exit_inference_mode:
            enabled, inside = before[node.args[0]]
        elif node.target is set_grad_enabled:
            enabled = node.args[0]
        else:
            continue
        node.target, node.args = set_grad_enabled, (enabled and not inside,)


def with_distinct_results(body: GraphModule) -> GraphModule:
    """The body, with a clone for each result that shares memory with an earlier one."""
    copy = editable_copy(body)
    graph, output = copy.graph, copy.graph.output_node()
    seen: set[StorageKey | None] = set()

    def distinct(result: Node) -> Node:
        is_shared = not seen.isdisjoint(traced_storages(result))
        seen.update(traced_storages(result))
        return graph.call_function(torch.ops.aten.clone.default, (result,)) if is_shared else result

    with graph.inserting_before(output):
        output.args = map_arg(output.args, distinct)
    return copy if len(graph.nodes) > len(body.graph.nodes) else body
