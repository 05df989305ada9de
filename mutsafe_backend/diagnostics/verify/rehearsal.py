"""Making one of Dynamo's graphs run as the eager program would, and on copies only."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from ...compat.aot import editable_copy
from ...compat.calls import call_name
from ...compat.inspection import preserved_versions


def with_eager_checkpoints(graph: GraphModule) -> GraphModule:
    """Dynamo's own checkpoint is made for tracing: run as it is, it draws new random numbers for backward."""
    copy = editable_copy(graph)
    for name, body in list(copy.named_children()):
        if isinstance(body, GraphModule):
            copy.add_module(name, with_eager_checkpoints(body))
    for node in copy.graph.nodes:
        if call_name(node) == "tag_activation_checkpoint":
            node.target, node.kwargs = checkpoint, {**node.kwargs, "use_reentrant": False}
    copy.recompile()
    return copy


def taking_stand_ins(function: Callable[..., Any], held: Sequence[Tensor]) -> Callable[..., Any]:
    """A graph holds some tensors itself, such as an optimizer's. This takes memory for each before its arguments."""

    def call(*values: Any) -> Any:
        originals = [tensor.data for tensor in held]
        with preserved_versions(held):
            try:
                for tensor, stand_in in zip(held, values):
                    tensor.data = stand_in
                return function(*values[len(held) :])
            finally:
                for tensor, original in zip(held, originals):
                    tensor.data = original

    return call
