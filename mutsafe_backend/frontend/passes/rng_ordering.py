"""Keeps every random operator in its own pass and in order, even one whose result is never used.

AOTAutograd takes random operators for pure. One that it drops or moves changes every number generated after it.
So while it works, each has an anchor: a user that counts as an effect and does nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...compat.min_cut import keep_in_backward, keep_in_own_pass, traced_in_backward
from ...compat.operators import HigherOrderOperator, Operator
from ...compat.schemas import draws_random_numbers, is_builtin, is_seeded
from ..capture.writes import tensors_in

_ANCHOR = torch.ops.aten._assert_tensor_metadata.default


def anchor_if_random(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
    if draws_random_numbers(operator, args, kwargs):
        for tensor in tensors_in([result])[:1]:
            _ANCHOR(tensor)


def may_use_rng(node: Node) -> bool:
    """Whether a call may give other results when repeated. Custom operators seldom declare that they draw."""
    if not isinstance(node.target, Operator):
        return isinstance(node.target, HigherOrderOperator)
    if is_seeded(node.target):
        return draws_random_numbers(node.target, node.args, node.kwargs)
    return not is_builtin(node.target)


def pin_rng_operators(joint: Graph) -> bool:
    """Forbid the partitioner to move random operators between passes. Returns whether backward has any."""
    anchors = _anchors(joint)
    in_backward = [node for node in joint.nodes if traced_in_backward(node) and is_seeded(node.target)]
    for node in anchors + in_backward:
        keep_in_own_pass(node)
    for anchor in anchors:
        anchor.meta["val"] = ()  # Under a memory budget, torch 2.11 asks every node for its size.
    return any(map(traced_in_backward, anchors))


def anchor_in_backward(node: Node) -> None:
    """Have the backward graph take or compute a value that it does not use."""
    with node.graph.inserting_before(node.graph.output_node()):
        anchor = node.graph.call_function(_ANCHOR, (node,))
    anchor.meta["val"] = ()
    keep_in_backward(anchor)


def remove_anchors(module: GraphModule) -> None:
    if anchors := _anchors(module.graph):
        for anchor in anchors:
            module.graph.erase_node(anchor)
        module.recompile()


def _anchors(graph: Graph) -> list[Node]:
    asserts = graph.find_nodes(op="call_function", target=_ANCHOR)
    return [node for node in asserts if len(node.args) == 1 and not node.kwargs]
