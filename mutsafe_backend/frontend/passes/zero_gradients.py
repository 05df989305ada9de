"""Skips the products of a backward pass whose gradient is all zeros.

The second derivative of a ReLU, and of its kin, is a tensor of zeros, which autograd sends back through every layer
before it. That is a third of the products in a gradient penalty. Zero times infinity is NaN, so each such tensor
becomes one number: zero if all that multiplied it is finite, and otherwise NaN.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...compat.aot import editable_copy
from ...compat.min_cut import traced_in_backward
from ..new_nodes import add_call, add_empty, integer_inputs
from ..partition.recomputation import is_view

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.mul.Tensor)
# These only move, add, mask or scale the elements of their first operand.
_LINEAR = (
    *(aten.clone.default, aten._to_copy.default, aten.sum.dim_IntList),
    *(aten.threshold_backward.default, aten.leaky_relu_backward.default, aten.native_dropout_backward.default),
    *(aten.avg_pool2d_backward.default, aten.max_pool2d_with_indices_backward.default),
)
# For each result of `convolution_backward`, the positions of the operands that multiply the gradient.
_CONVOLUTION_FACTORS = ((2,), (1,), ())


def without_zero_gradients(backward: GraphModule) -> GraphModule:
    module = editable_copy(backward)
    graph, integers = module.graph, integer_inputs(module.graph)
    numbers: dict[Node, Node] = {}  # For each tensor of zeros, the scalar that all its elements are.
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided):
            continue
        with graph.inserting_before(node):
            if node.target is aten.zeros_like.default and traced_in_backward(node):
                numbers[node] = add_call(graph, aten.zeros.default, [], device=value.device)
            elif is_view(node) and node.args[0] in numbers and node.target is not aten.view.dtype:
                numbers[node] = numbers[node.all_input_nodes[0]]
            elif (operands := _operands(node, numbers)) and (empty := add_empty(graph, value, integers)):
                number = numbers[operands[0]]
                for factor in operands[1:]:
                    number = add_call(graph, aten.add.Tensor, number, numbers.get(factor) or _times_zero(factor))
                filled = add_call(graph, aten.copy.default, empty, number)
                filled.meta["val"] = value  # Its views refer to this storage.
                node.replace_all_uses_with(filled)
                numbers[filled] = number
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _operands(node: Node, zeros: dict[Node, Node]) -> list[Node]:
    """If the node is zeros too: the operand that makes it so, and then the others that could make it NaN."""
    args: Any = node.args
    are_tensors = all(isinstance(each, Node) and isinstance(each.meta.get("val"), Tensor) for each in args)
    if node.target is operator.getitem and args[0].target is aten.convolution_backward.default:
        found = [args[0].args[position] for position in (0, *_CONVOLUTION_FACTORS[args[1]])]
    elif node.target in _PRODUCTS and are_tensors:
        found = sorted(args, key=lambda each: each not in zeros)
    elif node.target is aten.add.Tensor and are_tensors and args[1] in zeros:
        found = list(args)
    else:
        found = list(args[:1]) if node.target in _LINEAR else []
    is_on_one_device = all(each.meta["val"].device == node.meta["val"].device for each in found)
    return found if found and found[0] in zeros and is_on_one_device else []


def _times_zero(factor: Node) -> Node:
    return add_call(factor.graph, aten.sum.default, add_call(factor.graph, aten.mul.Tensor, factor, 0))
