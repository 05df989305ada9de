"""The common activations and their derivatives. Stock decompositions cover the others."""

import math

import torch

from ..ir.expr import Expr, apply, const, where
from .pointwise import clamp, elementwise

_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_SIXTH = const(1 / 6, torch.float32).number  # Eager uses this one in float64 too.


@elementwise("sigmoid")
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def _normal_cdf(x: Expr) -> Expr:
    return (1 + apply("erf", x * math.sqrt(0.5))) * 0.5


def _logit_of_cdf(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and loses nothing in the left tail.
    return x * (x * x * (_TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE)


@elementwise("gelu")
def _gelu(x: Expr, approximate: str) -> Expr:
    return x / (1 + apply("exp", -_logit_of_cdf(x))) if approximate == "tanh" else x * _normal_cdf(x)


@elementwise("gelu_backward")
def _gelu_backward(grad: Expr, x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        cdf = sigmoid(_logit_of_cdf(x))
        return grad * (cdf + x * cdf * (1 - cdf) * (x * x * (3 * _TANH_SCALE * _TANH_CUBIC) + _TANH_SCALE))
    return grad * (_normal_cdf(x) + x * (apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))))


elementwise("relu")(lambda x: clamp(x, 0, None))
elementwise("hardtanh")(clamp)
elementwise("silu")(lambda x: x / (1 + apply("exp", -x)))
elementwise("leaky_relu")(lambda x, slope: where(x > 0, x, x * slope))
elementwise("threshold_backward")(lambda grad, x, threshold: where(x <= threshold, 0, grad))
elementwise("hardtanh_backward")(lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad))
elementwise("hardsigmoid_backward")(lambda grad, x: where((x > -3) & (x < 3), grad * _SIXTH, 0))
elementwise("silu_backward")(lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))))
elementwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
elementwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
elementwise("native_dropout_backward")(lambda grad, kept, scale: grad * kept * scale)
