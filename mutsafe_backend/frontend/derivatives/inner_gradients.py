"""Has Dynamo trace `autograd.grad(..., create_graph=True)` into the graph, where it would break the graph.

The gradient then fuses with the function around it, and the whole loss has one backward pass.
"""

from typing import Any

from torch.fx import Node

from ...compat.calls import call_name
from ...compat.dynamo import GradCall
from ...compat.operators import HigherOrderOperator


def may_trace(call: GradCall) -> bool:
    """Whether a trace gives eager's gradient. If it does so for some inputs only, this guards them."""
    if not call.creates_graph or call.is_batched or call.has_hooks or call.targets is None:
        return False
    if any(isinstance(node.target, HigherOrderOperator) and not _is_checkpoint(node) for node in call.nodes):
        return False  # Dynamo takes the gradients that come out of these for constants.
    inputs = [
        node for node in call.nodes if node.op == "placeholder" and getattr(_example(node), "requires_grad", False)
    ]
    targets = {node for node in inputs if any(_example(node) is _example(target) for target in call.targets)}
    # A trace sees neither a hook on an input, nor that one input was computed from another.
    expected = [(node, "_backward_hooks", None) for node in targets]
    expected += [(node, "is_leaf", True) for node in inputs if targets - {node}]
    return call.guard_inputs(expected)


def _is_checkpoint(node: Node) -> bool:
    return call_name(node) == "tag_activation_checkpoint"


def _example(node: Node) -> Any:
    return node.meta.get("example_value")
