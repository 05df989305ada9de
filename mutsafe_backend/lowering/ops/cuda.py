"""The elementwise operators whose CUDA kernels in ATen compute otherwise than their CPU kernels.

The other rules follow the CPU. CUDA's kernels multiply by a scalar's reciprocal, fuse a product with the sum that
takes it, keep other scalars in float32, and round more intermediate results to half precision.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...ir.expr import HALF_TYPES, Const, Expr, apply, const, where
from ...ir.values import View
from ..builder import Builder
from .activations import SIXTH
from .division import divide, floor_divide, floored_quotient
from .elementwise import ELEMENTWISE, ON_CUDA, Context, Elementwise, Function, is_host_scalar
from .pointwise import clamp, power_by_rounded_square


def _on_cuda(name: str, **properties: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ON_CUDA[name] = Elementwise(function, **properties)
        return function

    return register


def _fused(a: Expr, factor: Expr | float, addend: Expr) -> Expr:
    """`a * factor + addend`, rounded once."""
    product = a * factor
    return apply("fma", a, factor, addend) if a.dtype.is_floating_point and product is not a else addend + product


def multiply_add(b: Builder, a: Expr, factor: Expr, addend: Expr) -> Expr:
    """`a * factor + addend` as eager's kernel on the builder's device computes it."""
    return _fused(a, factor, addend) if b.device.type == "cuda" else a * factor + addend


def _subtract(x: Expr, y: Expr, alpha: Expr | float = 1) -> Expr:
    return x - y if y * alpha is y else _fused(y, -alpha, x)


_on_cuda("add", wraps_scalars=True)(lambda x, y, alpha=1: _fused(y, alpha, x))
_on_cuda("sub", wraps_scalars=True)(_subtract)
_on_cuda("rsub", wraps_scalars=True)(lambda x, y, alpha=1: _subtract(y, x, alpha))
_on_cuda("pow", rounds_scalars=True, takes_context=True)(power_by_rounded_square)
_on_cuda("fma")(_fused)
_on_cuda("addcdiv")(lambda x, a, b, value=1: _fused(a / b, value, x))
_on_cuda("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) * SIXTH)
_on_cuda("hardswish")(lambda x: x * clamp(x + 3, 0, 6) * SIXTH)
for _name in ("threshold", "threshold_backward"):
    ON_CUDA[_name] = replace(ELEMENTWISE[_name], rounds_scalars=True)


@_on_cuda("addcmul")
def _addcmul(x: Expr, a: Expr, b: Expr, value: Expr | float = 1) -> Expr:
    return _fused(a, b, x) if a * value is a else _fused(a * b, value, x)


@_on_cuda("lerp")
def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    is_small, span = (weight > -0.5) & (weight < 0.5), end - start
    return where(is_small, _fused(span, weight, start), _fused(span, weight - 1, end))


@_on_cuda("sigmoid_backward", takes_context=True)
def _sigmoid_backward(context: Context, grad: Expr, y: Expr) -> Expr:
    return context.rounded(grad * context.rounded(1 - y)) * y


@_on_cuda("tanh_backward", takes_context=True)
def _tanh_backward(context: Context, grad: Expr, y: Expr) -> Expr:
    if context.dtype in HALF_TYPES:
        return grad * context.rounded(1 - context.rounded(y * y))
    return grad * _fused(-y, y, const(1, y.dtype))


def _reciprocal(x: Expr) -> Expr:
    return const(1 / x.number, x.dtype) if isinstance(x, Const) and x.number else 1 / x


def _multiplies_by_reciprocal(context: Context) -> bool:
    return context.dtype.is_floating_point and is_host_scalar(context.operands[1])


@_on_cuda("floor_divide", wraps_scalars=True, takes_context=True)
def _floor_divide(context: Context, x: Expr, y: Expr) -> Expr:
    if not _multiplies_by_reciprocal(context):
        return floor_divide(context, context.rounded(x), y)
    return floored_quotient(x, y, lambda dividend: dividend * _reciprocal(y))


@_on_cuda("div", wraps_scalars=True, takes_context=True)
def _divide(context: Context, x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if not _multiplies_by_reciprocal(context):
        return divide(context, context.rounded(x), y, rounding_mode)
    if rounding_mode is None:  # This kernel alone takes the reciprocal in float64.
        divisor = context.b.history.dynamic_floats.get(context.operands[1], context.operands[1])
        return x * _reciprocal(context.b.load(divisor, (), torch.float64)).to(x.dtype)
    return _floor_divide(context, x, y) if rounding_mode == "floor" else apply("trunc", x * _reciprocal(y))


def multi_tensor_kernel(name: str, b: Builder, operands: Sequence[Any]) -> Elementwise | None:
    """What CUDA's kernel for a whole list computes, if eager launches one and it differs from the single-tensor one."""
    if b.device.type != "cuda" or name not in ("div", "pow") or not _takes_one_launch(b, operands):
        return None
    if name == "pow":
        return Elementwise(lambda x, y: x * x if y is const(2, y.dtype) else apply("pow", x, y))
    # Only a single scalar is turned into its reciprocal.
    return Elementwise(operator.truediv) if isinstance(operands[1], list) else None


def _takes_one_launch(b: Builder, operands: Sequence[Any]) -> bool:
    """Whether the lists hold floats of one type, without gaps, and are laid out alike."""
    lists = [each for each in operands if isinstance(each, list) and isinstance(each[0], View)]

    def is_alike(x: View, model: View) -> bool:
        is_dense = replace(x.layout, offset=0).is_dense
        is_in_order = x.sizes == model.sizes and x.layout.dims_outermost_first() == model.layout.dims_outermost_first()
        return x.dtype == b.out.dtype and not is_host_scalar(x) and is_dense and is_in_order

    return b.out.dtype.is_floating_point and all(is_alike(*pair) for each in lists for pair in zip(each, lists[0]))
