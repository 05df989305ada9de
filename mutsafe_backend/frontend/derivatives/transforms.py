"""Forward mode and batching. No kernel can see a dual tensor's tangent, or read a batched tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import GraphModule

from ...compat import autograd
from ...compat.calls import call_name, nested_nodes
from ...compat.dynamo import guard_dual_level
from ...compat.tensor_state import hint_of, inner_tensors
from ...quirks.refusals import ignored_jvp
from ..aot_graph import AOTGraph, Function
from ..capture.unused_results import Tangents, pruned
from ..refusals import Refusals, Unrepresentable
from ..source import first_line, source_line

Linear = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]


def unless_dual(compiled: Function, graph: GraphModule, uncompiled: Callable[[Unrepresentable], Function]) -> Function:
    """Run Dynamo's graph uncompiled when an input has a tangent, which no guard of Dynamo's notices."""
    is_in_dual_level = autograd.is_in_dual_level

    def call(*arguments: Any) -> Sequence[Any]:
        if is_in_dual_level() and has_duals(arguments):
            return uncompiled(Unrepresentable("an input is a dual tensor", first_line(graph.graph)))(*arguments)
        return compiled(*arguments)

    return call


def refusal_in_python(graph: GraphModule) -> Unrepresentable | None:
    """Why even Dynamo's graph would be wrong in forward mode, if that is on. It guards that forward mode stays off."""
    reason, line = ignored_jvp(), first_line(graph.graph)
    # Dynamo takes every input for one without a tangent, and AOTAutograd every result.
    if node := next((node for node in nested_nodes(graph) if call_name(node) in ("_make_dual", "_unpack_dual")), None):
        reason, line = reason or "it makes or unpacks a dual tensor at its caller's level", source_line(node)
    if reason:
        guard_dual_level()
    return Unrepresentable(reason, line) if reason and autograd.is_in_dual_level() else None


def has_duals(values: Sequence[Any]) -> bool:
    tensors = (each for value in values for each in (value, *inner_tensors(value)) if isinstance(each, Tensor))
    return autograd.is_in_dual_level() and any(map(autograd.has_tangent, tensors))


def is_transformed(gradients: Sequence[Any]) -> bool:
    return autograd.is_in_func_transform() or has_duals(gradients) or any(map(autograd.is_legacy_batched, gradients))


def run_uncompiled(
    backward: AOTGraph, saved: Sequence[Any], gradients: Sequence[Tensor], absent: Tangents, refusals: Refusals
) -> Sequence[Any]:
    """Run a backward graph on ATen, whose operators have rules for batched and dual tensors."""
    kind = "dual" if has_duals(gradients) else "batched or sparse"
    refusals.announce(Unrepresentable(f"its backward pass gets {kind} gradients", first_line(backward.module.graph)))
    models = [node.meta["val"] for node in backward.tangents.values()]
    module = pruned(backward.module, absent) if absent else backward.module
    tokens = [None] * (len(models) - len(gradients))
    return module(*saved, *map(_laid_out_like, models, gradients), *tokens)


def _laid_out_like(model: Tensor, gradient: Tensor) -> Tensor:
    order = sorted(range(model.ndim), key=lambda dim: -(hint_of(model.stride(dim)) or 0))
    return gradient.permute(order).contiguous().permute([order.index(dim) for dim in range(model.ndim)])


def through_linear(function: Linear, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Apply a linear function of plain tensors to each row of batched ones, or to both parts of dual ones."""
    if batch := autograd.outermost_batch(gradients):
        with batch.unwrapped():
            rows = [through_linear(function, row) for row in zip(*(each.unbind() for each in batch.tensors))]
            stacks = [None if column[0] is None else torch.stack(column) for column in zip(*rows)]
        return tuple(None if each is None else batch.wrap(each) for each in stacks)
    if autograd.is_in_func_transform() or any(map(autograd.is_legacy_batched, gradients)):
        raise Unrepresentable("it is taken under a transform other than `torch.vmap` or one `is_grads_batched`")
    if has_duals(gradients):
        parts = [forward_ad.unpack_dual(gradient) for gradient in gradients]
        primals = function([primal for primal, _ in parts])
        tangents = function([torch.zeros_like(primal) if tangent is None else tangent for primal, tangent in parts])
        return tuple(None if a is None or b is None else forward_ad.make_dual(a, b) for a, b in zip(primals, tangents))
    return tuple(function(gradients))
