"""The stock decompositions: those of torch that give what eager gives, and a few that torch lacks.

One of torch's is left out if it refuses other inputs than eager does (`binary_cross_entropy`,
`index_fill`, the margin losses), treats NaN differently (`soft_margin_loss_backward`), draws random
numbers, or would replace a tuned library kernel.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...compat.operators import Operator
from ...compat.pure_trace import stock_decompositions
from .losses import LOSSES

aten = torch.ops.aten

_ACTIVATIONS = """
    celu elu glu glu_backward hardsigmoid_backward leaky_relu leaky_relu_backward log_sigmoid_backward
    log_sigmoid_forward mish mish_backward _prelu_kernel _prelu_kernel_backward _safe_softmax softplus
    softplus_backward threshold_backward native_dropout_backward
"""
_POINTWISE = """
    addcdiv addcmul deg2rad rad2deg frac heaviside isinf isneginf isposinf lerp logaddexp logaddexp2 masked_fill
    nan_to_num rsub sgn sinc fill
"""
_LOGARITHMS = "logit special_entr special_xlog1py xlogy"
_REDUCTIONS = """
    all aminmax count_nonzero dist logsumexp nansum norm std std_mean trace _fused_rms_norm _fused_rms_norm_backward
    _weight_norm_interface
"""
_REARRANGEMENTS = """
    channel_shuffle diag_embed diagonal_backward eye pixel_shuffle pixel_unshuffle repeat rot90 tril triu
"""
_VIEW_COPIES = """
    alias_copy diagonal_copy expand_copy narrow_copy permute_copy split_with_sizes_copy squeeze_copy t_copy
    transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy
"""


def _from_torch(*families: str) -> dict[Operator, Callable[..., Any]]:
    names = {f"aten::{name}" for family in families for name in family.split()}
    return {
        operator: function
        for operator, function in stock_decompositions.items()
        if isinstance(operator, Operator) and operator._schema.name in names and not operator._schema.is_mutable
    }


def _cross(x: torch.Tensor, y: torch.Tensor, *, dim: int = -1) -> torch.Tensor:
    """Decompose `linalg_cross`, rounding each product to half precision as eager does. Torch's own does not."""
    return x.roll(-1, dim) * y.roll(1, dim) - x.roll(1, dim) * y.roll(-1, dim)


def _unless_half_on_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decomposition that declines half precision on the CPU, where eager rounds the steps around the logarithm."""

    def decomposition(*operands: Any) -> Any:
        tensors = [each for each in operands if isinstance(each, torch.Tensor)]
        is_half = any(each.is_floating_point() and each.itemsize < 4 for each in tensors)
        return NotImplemented if is_half and all(each.is_cpu for each in tensors) else function(*operands)

    return decomposition


def _copy_of(view: Operator) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: view(*args, **kwargs).clone(memory_format=torch.contiguous_format)


MOVING = _from_torch(_REARRANGEMENTS, _VIEW_COPIES)  # These compute nothing.
STOCK: dict[Operator, Callable[..., Any]] = {
    **_from_torch(_ACTIVATIONS, _POINTWISE, _REDUCTIONS),
    **MOVING,
    **{operator: _unless_half_on_the_cpu(function) for operator, function in _from_torch(_LOGARITHMS).items()},
    **_from_torch("binary_cross_entropy_with_logits"),
    **LOSSES,
    aten.linalg_cross.default: _cross,
    aten.select_copy.int: _copy_of(aten.select.int),
    aten.slice_copy.Tensor: _copy_of(aten.slice.Tensor),
}
