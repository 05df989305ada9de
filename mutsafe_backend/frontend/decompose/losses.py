"""Decompositions of the elementwise losses.

Torch's own compute in float32 throughout. Eager's kernels round their steps and their scalars to half precision, so a
squared error overflows and the `2 / n` of a mean loses digits. These take the same steps in the operands' own type.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat.operators import Operator

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # Values of the `reduction` argument.

LOSSES: dict[Operator, Callable[..., Any]] = {}


def _decomposes(operator: Operator, *, promotes: bool = False) -> Callable[[Callable[..., Tensor]], Any]:
    """Register a decomposition for operands of one float type. With `promotes`, other floats are converted to it."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def decomposition(*args: Any) -> Any:
            if promotes:
                common = torch.result_type(*args[:2])
                args = (args[0].to(common), args[1].to(common), *args[2:])
            dtype, *others = {each.dtype for each in args if isinstance(each, Tensor)}
            return function(*args) if dtype.is_floating_point and not others else NotImplemented

        LOSSES[operator] = decomposition
        return function

    return register


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _share(x: Tensor, reduction: int, factor: float = 1.0) -> Tensor:
    """`factor` times the weight of one element in the reduction, in the type of `x`."""
    return x.new_full((), factor / x.numel() if reduction == _MEAN else factor)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _distance_and_limit(x: Tensor, target: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """`|x - target|` and `limit` in float32, for the robust losses. CUDA first rounds a half-precision difference."""
    if x.is_cpu:
        x, target = _widened(x), _widened(target)
    return _widened(x - target).abs(), _widened(x.new_full((), limit))


@_decomposes(aten.mse_loss.default, promotes=True)
def _mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    error = x - target
    return _reduced(error * error, reduction)


@_decomposes(aten.mse_loss_backward.default)
def _mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _share(x, reduction, 2.0) * (x - target) * grad


@_decomposes(aten.huber_loss.default, promotes=True)
def _huber_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    distance, limit = _distance_and_limit(x, target, delta)
    losses = torch.where(distance < limit, 0.5 * distance * distance, limit * (distance - 0.5 * limit))
    return _reduced(losses.to(x.dtype), reduction)


@_decomposes(aten.huber_loss_backward.default)
def _huber_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    error, share, limit = x - target, _share(x, reduction), x.new_full((), delta)
    return torch.where(error.abs() > limit, error.sign() * share * grad * limit, share * error * grad)


@_decomposes(aten.smooth_l1_loss.default, promotes=True)
def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    distance, limit = _distance_and_limit(x, target, beta)
    losses = torch.where(distance < limit, 0.5 * distance * distance / limit, distance - 0.5 * limit)
    return _reduced(losses.to(x.dtype), reduction)


@_decomposes(aten.smooth_l1_loss_backward.default)
def _smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    if beta == 0:  # Each of eager's kernels has its own answer where there is no error.
        return NotImplemented
    dtype = x.dtype
    if x.is_cpu and dtype == torch.bfloat16:
        grad, x, target = map(_widened, (grad, x, target))
    error, share, limit = x - target, _share(x, reduction), x.new_full((), beta)
    return torch.where(error.abs() > limit, error.sign() * share * grad, share * error * grad / limit).to(dtype)


@_decomposes(aten.soft_margin_loss.default)
def _soft_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced((-x * target).exp().log1p(), reduction)


@_decomposes(aten.binary_cross_entropy_backward.default)
def _binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    gradient = grad * (x - target) / torch.maximum((1 - x) * x, x.new_full((), 1e-12))
    gradient = gradient if weight is None else gradient * weight
    return gradient / x.numel() if reduction == _MEAN else gradient
