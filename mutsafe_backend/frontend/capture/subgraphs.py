"""The bodies of `cond`, `while_loop` and nested regions, which torch functionalizes out of the observer's sight.

No write can be repaired there. A body is refused if it writes a storage that it also reaches by a kind of view
that would have needed repair.
"""

import torch
from torch.fx import GraphModule, Node, map_arg

from ...compat.aot import editable_copy
from ...compat.calls import call_name, is_custom_call, written_operands
from ...compat.tensor_state import StorageKey, storage_keys
from ..refusals import Unrepresentable
from ..source import source_line

_NEEDING_REPAIR = ("as_strided", "unfold", "expand", "broadcast", "unsafe_chunk", "unsafe_split")


def check_body(body: GraphModule) -> None:
    for module in body.modules():
        if isinstance(module, GraphModule):
            _check_nodes(list(module.graph.nodes))


def with_distinct_results(body: GraphModule) -> GraphModule:
    """A body whose results share no memory. Torch requires that of a `scan`, yet saves a carry uncopied."""
    copy = editable_copy(body)
    graph, output = copy.graph, copy.graph.output_node()
    seen: set[StorageKey | None] = set()

    def distinct(result: Node) -> Node:
        is_shared = not seen.isdisjoint(_storages(result))
        seen.update(_storages(result))
        return graph.call_function(torch.ops.aten.clone.default, (result,)) if is_shared else result

    with graph.inserting_before(output):
        output.args = map_arg(output.args, distinct)
    return copy if len(graph.nodes) > len(body.graph.nodes) else body


def _check_nodes(nodes: list[Node]) -> None:
    doubtful = {key for node in nodes if call_name(node).startswith(_NEEDING_REPAIR) for key in _storages(node)}
    for node in nodes:
        for target in written_operands(node):
            if not doubtful.isdisjoint(_storages(target)):
                reason = "the body of a higher-order operator writes memory that it also restrides"
                raise Unrepresentable(reason, source_line(node))
        if is_custom_call(node) and written_operands(node):
            keys = [key for operand in _operands(node) for key in _storages(operand)]
            if len(set(keys)) < len(keys):
                reason = "the body of a higher-order operator hands one storage twice to an operator that writes"
                raise Unrepresentable(reason, source_line(node))


def _operands(node: Node) -> list[Node]:
    operands: list[Node] = []
    map_arg((node.args, node.kwargs), operands.append)
    return operands


def _storages(node: Node) -> list[StorageKey | None]:
    return storage_keys(node.meta.get("example_value", node.meta.get("val")))
