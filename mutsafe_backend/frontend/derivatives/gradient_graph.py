"""Builds the graph of a gradient: Dynamo's graph, followed by `autograd.grad` with `create_graph=True`."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...compat import aot
from ...compat.autograd import without_autocast
from ...compat.dynamo import set_grad_enabled
from ...compat.tensor_state import autograd_base
from ..new_nodes import after_inputs, replace_argument

# The mark of a node that stands for an input, and so comes before the forward pass.
STANDS_FOR_INPUT = "mutsafe_stands_for_input"


def gradient_graph(
    forward: GraphModule,
    *,
    grad_mode: bool,
    written: Collection[int],
    constants: Mapping[int, int],
    residuals: int,
    sources: Sequence[aot.GradientSource],
    wanted: Sequence[int],
) -> GraphModule:
    """A graph that returns the gradients of the `wanted` inputs of `forward`.

    It takes the inputs of `forward`, some residuals that it ignores, and a gradient for each of `sources`. It works on
    copies of the `written` inputs, and has the `constants` built in.
    """
    module = aot.editable_copy(forward)
    aot.forget_sources(module)
    graph, output = module.graph, module.graph.output_node()
    inputs = graph.find_nodes(op="placeholder")
    latest: list[Any] = list(inputs)
    with after_inputs(graph):
        added = [graph.placeholder(f"residual_{len(inputs) + n}") for n in range(residuals)]
        gradients = [graph.placeholder(f"gradient_{len(inputs) + len(added) + n}") for n in range(len(sources))]
        for position in (*written, *constants):
            users = list(inputs[position].users)
            latest[position] = constants[position] if position in constants else _add_stand_in(inputs[position])
            for user in users:
                replace_argument(user, inputs[position], latest[position])
        graph.call_function(set_grad_enabled, (grad_mode,))
    results: Any = output.args[0]
    with graph.inserting_before(output):
        graph.call_function(set_grad_enabled, (True,))
        roots = [latest[index] if kind == "input" else results[index] for kind, index in sources]
        roots = [
            graph.call_function(autograd_base, (root,)) if kind == "base" else root
            for root, (kind, _) in zip(roots, sources)
        ]
        call = graph.call_function(pull_back, (roots, [inputs[position] for position in wanted], gradients))
        call.meta["stack_trace"] = next(
            filter(None, (node.meta.get("stack_trace") for node in reversed(graph.nodes))), ""
        )
        output.args = (tuple(graph.call_function(operator.getitem, (call, n)) for n in range(len(wanted))),)
    module.recompile()
    return module


def pull_back(roots: Sequence[Tensor], inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor | None]:
    with without_autocast():
        found = torch.autograd.grad(roots, inputs, gradients, create_graph=True, allow_unused=True)
    # AOTAutograd would rebuild a returned view from its base, and not always faithfully.
    return [None if gradient is None else gradient.clone() for gradient in found]


def _add_stand_in(placeholder: Node) -> Node:
    copy = placeholder.graph.call_method("clone", (placeholder,))
    copy.meta[STANDS_FOR_INPUT] = True
    return copy
