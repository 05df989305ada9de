"""Adapts Dynamo's graph for `verify`, so that it runs as the eager program would, and touches only copies."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from ...compat.aot import editable_copy
from ...compat.calls import call_name
from ...compat.inspection import preserved_versions


def with_eager_checkpoints(graph: GraphModule) -> GraphModule:
    """A copy of the graph that calls `torch.utils.checkpoint` in place of Dynamo's checkpoint operator.

    That operator is made for tracing. Run as it is, it draws new random numbers for backward.
    """
    copy = editable_copy(graph)
    for name, body in list(copy.named_children()):
        if isinstance(body, GraphModule):
            copy.add_module(name, with_eager_checkpoints(body))
    for node in copy.graph.nodes:
        if call_name(node) == "tag_activation_checkpoint":
            node.target, node.kwargs = checkpoint, {**node.kwargs, "use_reentrant": False}
    copy.recompile()
    return copy


def with_held_tensors_as_arguments(function: Callable[..., Any], held: Sequence[Tensor]) -> Callable[..., Any]:
    """Wraps `function` to take a replacement for each of the `held` tensors, before its own arguments.

    A graph holds some tensors as attributes, such as an optimizer's, and a dry run must not update those.
    """

    def call(*values: Any) -> Any:
        originals = [tensor.data for tensor in held]
        with preserved_versions(held):
            try:
                for tensor, replacement in zip(held, values):
                    tensor.data = replacement
                return function(*values[len(held) :])
            finally:
                for tensor, original in zip(held, originals):
                    tensor.data = original

    return call
