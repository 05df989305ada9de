"""What the generated kernels fuse, told to a partitioner that expects to see decomposed operators."""

import operator

import torch
from torch.fx import Node

from ...compat import functionalization as functional
from ...compat.min_cut import fusible_in_torch, recomputable_in_torch, traced_in_backward
from ...compat.operators import Operator

aten = torch.ops.aten

# Beside what torch lists: pointwise operators that lack the tag, data movement, norms and softmax.
_FUSED = frozenset(
    getattr(aten, name)
    for name in """
        copy fill zero masked_fill tril lift_fresh_copy ones_like new_ones new_full
        elu elu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
        hardshrink hardshrink_backward softshrink softshrink_backward
        leaky_relu leaky_relu_backward mish mish_backward softplus_backward native_dropout_backward
        cat stack constant_pad_nd flip repeat slice_backward select_backward slice_scatter select_scatter embedding
        native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
        _fused_rms_norm _fused_rms_norm_backward native_batch_norm_backward
        _native_batch_norm_legit_no_training
        _softmax _safe_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
        nll_loss_forward nll_loss_backward upsample_nearest2d upsample_nearest2d_backward
    """.split()  # noqa: SIM905
    if hasattr(aten, name)
)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, Operator) and functional.is_view(node.target)


def is_fusible(node: Node) -> bool:
    return fusible_in_torch(node) or is_view(node) or _is_fused(node)


def is_recomputable(node: Node) -> bool:
    # Saving its input takes as much room as saving its result, and backward would take every exponential twice.
    if node.target is aten._log_softmax.default:
        return False
    if isinstance(node.meta.get("val"), tuple | list) and not is_view(node) and _is_stored_for_backward(node):
        return False
    return recomputable_in_torch(node) or is_view(node) or _is_fused(node)


def _is_fused(node: Node) -> bool:
    return isinstance(node.target, Operator) and node.target.overloadpacket in _FUSED


def _is_stored_for_backward(node: Node) -> bool:
    """Recomputing a value that a library call reads costs a kernel. Torch sees that only for single results."""
    return any(
        _is_stored_for_backward(user)
        if user.target is operator.getitem or is_view(user)
        else traced_in_backward(user) and not is_fusible(user)
        for user in node.users
    )
