"""The common activations and their derivatives. Stock decompositions cover the others."""

import functools
import math

import torch

from ...compat.operators import real_tensors
from ...ir.arithmetic import less
from ...ir.expr import FALSE, Const, Expr, apply, const, where
from ..builder import arithmetic_type
from ..table import aten, require
from .elementwise import Context, elementwise
from .pointwise import clamp

_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
SIXTH = const(1 / 6, torch.float32).number  # Eager uses this one in float64 too.
_VECTOR_STEP = 64  # The bytes that ATen's vector loop takes at a time.


@elementwise("sigmoid")
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def _normal_cdf(x: Expr) -> Expr:
    return (1 + apply("erf", x * math.sqrt(0.5))) * 0.5


def _logit_of_cdf(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and loses nothing in the left tail.
    return x * (x * x * (_TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE)


@elementwise("gelu", takes_context=True)
def _gelu(context: Context, x: Expr, approximate: str) -> Expr:
    result = x / (1 + apply("exp", -_logit_of_cdf(x))) if approximate == "tanh" else x * _normal_cdf(x)
    layout = context.operands[0].layout
    is_contiguous = layout.numel != 1 and layout.is_contiguous
    if context.b.device.type == "cpu" and is_contiguous:
        for infinity, by_formula in ((math.inf, math.inf), (-math.inf, math.nan)):
            if (in_eager := _onednn_gelu(infinity, context.dtype, approximate)) is not const(by_formula, x.dtype):
                result = where(x.eq(infinity), in_eager, result)
    return result


def _onednn_gelu(number: float, dtype: torch.dtype, approximate: str) -> Expr:
    """Eager's `gelu` of a number in a contiguous tensor. That is oneDNN's, whose infinities vary by processor."""
    with real_tensors():
        result = aten.gelu(torch.full([2], number, dtype=dtype, device="cpu"), approximate=approximate)[0].item()
    return const(result, arithmetic_type(dtype))


@elementwise("gelu_backward")
def _gelu_backward(grad: Expr, x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        cdf = sigmoid(_logit_of_cdf(x))
        return grad * (cdf + x * cdf * (1 - cdf) * (x * x * (3 * _TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE))
    return grad * (_normal_cdf(x) + x * (apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))))


def _is_in_vector_code(context: Context, place: int) -> bool:
    """Whether eager gives the operand at `place` to the CPU's vector code.

    That code takes all but the last few elements of each run without gaps. Here those few get its answer too.
    """
    runs = context.operands[place].layout.footprint
    if context.b.device.type != "cpu" or runs.strides[-1:] != (1,):
        return False
    return not less(runs.sizes[-1] * context.dtype.itemsize, _VECTOR_STEP) or _vectorises_tails()


def _is_nan_in_vector_code(context: Context, place: int, x: Expr) -> Expr:
    """Whether `x` is a NaN in the CPU's vector code, which negates comparisons and so takes the other branch."""
    return x.ne(x) if _is_in_vector_code(context, place) else FALSE


@functools.cache
def _vectorises_tails() -> bool:
    """Whether the CPU's vector code also takes a run that is shorter than its step, as in torch 2.16."""
    with real_tensors():
        grad, x = (torch.full([3], each, dtype=torch.float32, device="cpu") for each in (1, math.nan))
        return bool(aten.hardtanh_backward(grad, x, -1, 1)[0] == 0)


@elementwise("softshrink", rounds_scalars=True, takes_context=True)
def _softshrink(context: Context, x: Expr, limit: Expr) -> Expr:
    is_on_cpu = context.b.device.type == "cpu"
    # Whether the CPU rounds the limit to half precision depends on torch's version.
    require(not is_on_cpu or context.b.load(context.operands[1], (), limit.dtype) is limit)
    keeps_sign = is_on_cpu and not _is_in_vector_code(context, 0)
    return where(apply("abs", x) <= limit, x * 0 if keeps_sign else 0, x - apply("copysign", limit, x))


@elementwise("hardshrink_backward", "softshrink_backward", rounds_scalars=True, takes_context=True)
def _shrink_backward(context: Context, grad: Expr, x: Expr, limit: Expr) -> Expr:
    return where((apply("abs", x) <= limit) | _is_nan_in_vector_code(context, 1, x), 0, grad)


@elementwise("elu_backward", takes_context=True)
def _elu_backward(
    context: Context, grad: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: Const, x: Expr
) -> Expr:
    slope = x + alpha * scale if is_result.number else alpha * scale * apply("exp", x * input_scale)
    return where((x <= 0) | _is_nan_in_vector_code(context, 5, x), grad * input_scale * slope, grad * scale)


@elementwise("hardtanh_backward", takes_context=True)
def _hardtanh_backward(context: Context, grad: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    return where((x <= low) | (x >= high) | _is_nan_in_vector_code(context, 1, x), 0, grad)


@elementwise("hardswish_backward", takes_context=True)
def _hardswish_backward(context: Context, grad: Expr, x: Expr) -> Expr:
    is_curved = (x < 3) | _is_nan_in_vector_code(context, 1, x)
    return where(x <= -3, 0, where(is_curved, grad * (x / 3 + 0.5), grad))


@elementwise("logit_backward", takes_context=True)
def _logit_backward(context: Context, grad: Expr, x: Expr, eps: Expr | None) -> Expr:
    gradient = grad / (x * (1 - x))
    if eps is None:
        return where((x < 0) | (x > 1), math.nan, gradient)
    require(isinstance(eps, Const) and eps.number >= 0)
    require(context.dtype == x.dtype or context.b.device.type != "cpu")  # The CPU rounds `1 - eps` to half precision.
    return where((x < eps) | (x > 1 - eps) | _is_nan_in_vector_code(context, 1, x), 0, gradient)


elementwise("relu")(lambda x: clamp(x, 0, None))
elementwise("hardtanh")(clamp)
elementwise("silu")(lambda x: x / (1 + apply("exp", -x)))
elementwise("leaky_relu")(lambda x, slope: where(x > 0, x, x * slope))
elementwise("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) / 6)
elementwise("hardswish")(lambda x: x * clamp(x + 3, 0, 6) / 6)
elementwise("hardshrink", rounds_scalars=True)(lambda x, limit: where(apply("abs", x) <= limit, 0, x))
elementwise("threshold")(lambda x, threshold, value: where(x <= threshold, value, x))
elementwise("threshold_backward")(lambda grad, x, threshold: where(x <= threshold, 0, grad))
elementwise("hardsigmoid_backward")(lambda grad, x: where((x > -3) & (x < 3), grad * SIXTH, 0))
elementwise("silu_backward")(lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))))
elementwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
elementwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
elementwise("native_dropout_backward")(lambda grad, kept, scale: grad * kept * scale)
