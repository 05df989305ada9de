"""Decides which calls of `autograd.grad` in a compiled function Dynamo traces, where it would break the graph.

A traced gradient fuses with the function around it, and the whole loss has one backward pass.
"""

from typing import Any

from torch.fx import Node

from ...compat.calls import call_name, example_of
from ...compat.grad_calls import GradCall
from ...compat.operators import HigherOrderOperator
from .hidden_paths import check_earlier_graphs, note_targets


def may_trace(call: GradCall) -> bool:
    """Whether a trace is wanted and gives eager's gradient. If it does so for some inputs only, this guards them."""
    if call.roots is None or call.targets is None:
        return False
    check_earlier_graphs(call)
    inputs = [node for node in call.inputs if getattr(example_of(node), "requires_grad", False)]
    # `x.float()` may be `x` itself.
    targets = {node for node in inputs if any(example_of(node) is example_of(target) for target in call.targets)}
    intermediates = [
        node for node in call.targets if all(example_of(node) is not example_of(each) for each in call.inputs)
    ]
    note_targets(call, intermediates)
    if not (call.creates_graph or intermediates) or call.is_batched or call.has_hooks:
        return False
    if any(isinstance(node.target, HigherOrderOperator) and not _is_checkpoint(node) for node in call.nodes):
        return False  # Dynamo takes the gradients that come out of these for constants.
    # A trace sees neither a hook on an input, nor that one input was computed from another.
    expected: list[tuple[Node, str, Any]] = [(node, "_backward_hooks", None) for node in targets]
    expected += [(node, "retains_grad", False) for node in targets]
    expected += [(node, "is_leaf", True) for node in inputs if targets - {node}]
    return call.guard_inputs(expected)


def _is_checkpoint(node: Node) -> bool:
    return call_name(node) == "tag_activation_checkpoint"
