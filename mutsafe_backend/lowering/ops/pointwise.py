"""Elementwise arithmetic, comparisons and logic."""

import functools
import math
import operator

import torch

from ...compat.operators import fma
from ...ir.expr import EXACT_FUNCTIONS, FALSE, TRANSCENDENTALS, Const, Expr, apply, const, where
from ..table import require, rule
from .elementwise import ELEMENTWISE, Context, Elementwise, Function, elementwise, lower_elementwise


def _float_function(name: str) -> Function:
    def function(*operands: Expr) -> Expr:
        # Rounding an integer changes nothing; every other function has a floating-point result.
        return apply(name, *operands) if operands[0].dtype.is_floating_point else operands[0]

    return function


for _name in (*TRANSCENDENTALS, *EXACT_FUNCTIONS):
    if _name != "pow":
        elementwise("round" if _name == "rint" else _name)(_float_function(_name))
for _name in ("abs", "neg", "minimum", "maximum"):
    elementwise(_name)(functools.partial(apply, _name))
for _name in ("lt", "le", "gt", "ge"):
    elementwise(_name, compares=True, rounds_scalars=True)(getattr(operator, _name))
for _name in ("eq", "ne"):
    elementwise(_name, compares=True, rounds_scalars=True)(functools.partial(apply, _name))
for _name in ("and", "or", "xor", "not"):
    elementwise(f"bitwise_{_name}", is_logical=True)(functools.partial(apply, _name))
    elementwise(f"logical_{_name}", conditions=(0, 1))(functools.partial(apply, _name))

elementwise("reciprocal")(lambda x: 1 / x)
elementwise("rsqrt")(lambda x: 1 / apply("sqrt", x))
elementwise("frac")(lambda x: x - apply("trunc", x))
elementwise("sign", "sgn")(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
elementwise("isnan", compares=True)(lambda x: x.ne(x))
elementwise("isinf", compares=True)(lambda x: apply("abs", x).eq(math.inf) if x.dtype.is_floating_point else FALSE)
elementwise("addcmul")(lambda x, a, b, value=1: x + a * value * b)
elementwise("addcdiv")(lambda x, a, b, value=1: x + a * value / b)
ELEMENTWISE["fma"] = Elementwise(lambda a, b, c: a * b + c)
rule(fma)(functools.partial(lower_elementwise, "fma"))
elementwise("where.self", conditions=(0,), is_logical=True)(where)
elementwise("masked_fill", conditions=(1,), is_logical=True)(lambda x, mask, value: where(mask, value, x))
elementwise("add", rounds_scalars=True, wraps_scalars=True)(lambda x, y, alpha=1: x + y * alpha)
elementwise("sub", rounds_scalars=True, wraps_scalars=True)(lambda x, y, alpha=1: x - y * alpha)
elementwise("rsub", rounds_scalars=True)(lambda x, y, alpha=1: y - x * alpha)
elementwise("clamp_min")(lambda x, low: clamp(x, low, None))
elementwise("clamp_max")(lambda x, high: clamp(x, None, high))


@elementwise("mul", wraps_scalars=True)
def multiply(x: Expr, y: Expr) -> Expr:
    """`x * y`, with a factor of 1 put first, where the IR keeps it: under `torch.set_flush_denormal` it flushes."""
    return y * x if y.dtype.is_floating_point and y is const(1, y.dtype) else x * y


@elementwise("clamp")
def clamp(x: Expr, low: Expr | float | None, high: Expr | float | None) -> Expr:
    for limit, name, exceeds in ((low, "maximum", operator.lt), (high, "minimum", operator.gt)):
        if isinstance(limit, Expr) and not (isinstance(limit, Const) and not math.isnan(limit.number)):
            x = apply(name, x, limit)
        elif limit is not None:
            x = where(exceeds(x, limit), limit, x)
    return x


@elementwise("lerp")
def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    # Measured from the nearer end, so that the weights 0 and 1 give the ends exactly.
    return where((weight > -0.5) & (weight < 0.5), start + weight * (end - start), end - (end - start) * (1 - weight))


@elementwise("pow", rounds_scalars=True, takes_context=True)
def _pow(context: Context, base: Expr, exponent: Expr) -> Expr:
    if context.dtype == torch.bfloat16:
        return power_by_rounded_square(context, base, exponent)
    return power(base, exponent)


def power_by_rounded_square(context: Context, base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const) and exponent.number in (3, -2) and base.dtype.is_floating_point:
        square = context.rounded(base * base)
        return square * base if exponent.number == 3 else 1 / square
    return power(base, exponent)


def power(base: Expr, exponent: Expr) -> Expr:
    is_float = base.dtype.is_floating_point
    if isinstance(exponent, Const):
        if exponent.number in range(4 if is_float else 64):
            return functools.reduce(operator.mul, [base] * int(exponent.number) or [const(1, base.dtype)])
        if is_float and exponent.number in (0.5, -0.5, -1, -2):
            magnitude = apply("sqrt", base) if abs(exponent.number) < 1 else power(base, -exponent)
            return magnitude if exponent.number > 0 else 1 / magnitude
    require(is_float)
    return apply("pow", base, exponent)


def _shift(name: str, x: Expr, count: Expr) -> Expr:
    require(not x.dtype.is_floating_point)
    is_valid = (count >= 0) & (count < torch.iinfo(x.dtype).bits)
    shifted_out = -(x < 0).to(x.dtype) if name == "shr" else const(0, x.dtype)
    return where(is_valid, apply(name, x, where(is_valid, count, 0)), shifted_out)


elementwise("bitwise_left_shift", "__lshift__")(functools.partial(_shift, "shl"))
elementwise("bitwise_right_shift", "__rshift__")(functools.partial(_shift, "shr"))
