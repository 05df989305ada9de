"""Rewrites pooling and batch norm so that min-cut can save less, as it would if they were decomposed."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compat.min_cut import is_checkpointed, traced_in_backward
from ..derivatives.numbering import ORIGIN
from ..new_nodes import add_call, add_layout_of

aten = torch.ops.aten

# By the number of dimensions that they pool over.
_MAX_POOLS: dict[Any, int] = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
}
POOLS = (*_MAX_POOLS, aten.avg_pool2d_backward.default, aten._adaptive_avg_pool2d_backward.default)
_BATCH_NORM = aten._native_batch_norm_legit_functional.default
_ORIGINAL_NORM = "mutsafe_original_norm"


def expose_rematerialization(joint: Graph) -> None:
    for node in list(joint.nodes):
        if node.target in _MAX_POOLS:
            _narrow_indices(node)
        if node.target in POOLS:
            _pass_layout_only(node)
        if node.target is _BATCH_NORM and not is_checkpointed(node) and not traced_in_backward(node):
            _normalise_from_statistics(node)


def restore_forward(forward: Graph) -> None:
    """Have forward use each batch norm's own result again, in place of the form that was added for backward."""
    by_name = {node.name: node for node in forward.nodes}
    for node in list(forward.nodes):
        if norm := by_name.get(node.meta.get(_ORIGINAL_NORM, "")):
            node.update_arg(0, norm)
    forward.eliminate_dead_code()


def _pass_layout_only(backward: Node) -> None:
    """Give a pooling's backward an empty tensor in place of the pooled one, of which it reads only the layout."""
    graph, pooled = backward.graph, backward.args[1]
    assert isinstance(pooled, Node)
    with graph.inserting_before(backward):
        layout = add_layout_of(pooled)
        backward.update_arg(1, add_call(graph, aten.new_empty_strided.default, backward.args[0], *layout))


def _narrow_indices(backward: Node) -> None:
    """Let max pooling's indices be saved in 16 or 32 bits, since they point into one plane."""
    graph, pooled, indices = backward.graph, backward.args[1], backward.args[-1]
    assert isinstance(pooled, Node) and isinstance(indices, Node)
    plane = math.prod(pooled.meta["val"].shape[-_MAX_POOLS[backward.target] :])
    fitting = [dtype for dtype in (torch.int16, torch.int32) if statically_known_true(plane <= torch.iinfo(dtype).max)]
    if fitting and not is_checkpointed(indices):
        with graph.inserting_before(backward):
            narrow = add_call(graph, aten._to_copy.default, indices, dtype=fitting[0])
            widened = add_call(graph, aten._to_copy.default, narrow, dtype=torch.int64)
        widened.meta[ORIGIN] = indices.meta.get(ORIGIN)
        backward.update_arg(len(backward.args) - 1, widened)


def _normalise_from_statistics(norm: Node) -> None:
    """Express a batch norm's result as a pointwise function of its statistics, which backward has anyway."""
    graph, items = norm.graph, {user.args[1]: user for user in norm.users}
    is_training = norm.args[5]
    if not is_training or not {0, 1, 2} <= items.keys() or items[2].meta["val"].itemsize < 4:
        return
    result, mean, inverse_deviation = items[0], items[1], items[2]
    norm.append(inverse_deviation)
    norm.append(mean)
    with graph.inserting_before(result):
        # The inverse deviation goes into the weight. The variance that it came from may be out of range.
        x, weight, bias = norm.args[:3]
        scale = inverse_deviation if weight is None else add_call(graph, aten.mul.Tensor, inverse_deviation, weight)
        if isinstance(bias, Node) and bias.meta["val"].dtype != mean.meta["val"].dtype:
            bias = add_call(graph, aten._to_copy.default, bias, dtype=mean.meta["val"].dtype)
        unit = add_call(graph, aten.ones_like.default, mean)
        frozen = aten._native_batch_norm_legit_no_training.default
        result.update_arg(0, add_call(graph, frozen, x, scale, bias, mean, unit, 0.0, 0.0))
    result.meta[_ORIGINAL_NORM] = norm.name
