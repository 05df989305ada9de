"""Elementwise arithmetic, comparisons and logic.

Each operator is a function on scalar expressions. `elementwise` does the broadcasting and the type
promotion around it, and the foreach rules reuse the same functions.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compat.operators import fma, real_tensors
from ..ir.expr import EXACT_FUNCTIONS, FALSE, TRANSCENDENTALS, Const, Expr, apply, const, where
from ..ir.index import Symbolic
from ..ir.layout import axes
from ..ir.values import View
from .builder import Builder, Number, arithmetic_type, fits
from .table import aten, require, rule

Function = Callable[..., Expr]


@dataclass(frozen=True)
class Elementwise:
    function: Function
    compares: bool = False  # It computes in the operands' common type, not in the result's.
    rounds_scalars: bool = False  # Eager converts scalar operands to the tensors' half-precision type.
    rounds_scalars_on_cpu: bool = False  # The same, but its GPU kernels keep them in float32.
    wraps_scalars: bool = False  # Eager does not ask whether a scalar operand fits the type.
    conditions: tuple[int, ...] = ()  # Positions of the operands that stay bool.
    is_logical: bool = False  # It takes bool as it is; the others count it as a small integer.
    may_raise: bool = False  # `function` takes the builder first.

    def __call__(self, b: Builder, *operands: Any, **keywords: Any) -> Expr:
        return self.compute(b, b.out, operands, keywords)

    def compute(self, b: Builder, out: View, operands: Sequence[Any], keywords: dict[str, Any]) -> Expr:
        at = axes(out.sizes)
        common = _common_type(operands) if self.compares else out.dtype
        working = torch.uint8 if common == torch.bool and not self.is_logical else arithmetic_type(common)

        def element(place: int | None, operand: Any) -> Any:
            if operand is None or isinstance(operand, str):
                return operand
            if place in self.conditions:
                return b.load(operand, at, torch.bool)
            require(fits(operand, common) or (place in (0, 1) and (self.wraps_scalars or self.compares)))
            if b.device.type == "cpu":
                is_scalar = place != 0 and (not isinstance(operand, View) or operand.ndim == 0)
                rounds = self.rounds_scalars or self.rounds_scalars_on_cpu
            else:
                is_scalar = not (isinstance(operand, View) and operand.value.device == b.device)
                rounds = self.rounds_scalars
            keeps_precision = is_scalar and common.is_floating_point and not rounds
            return b.converted(operand, at, working if keeps_precision else common).to(working)

        function = functools.partial(self.function, b) if self.may_raise else self.function
        named = {name: element(None, operand) for name, operand in keywords.items()}
        return function(*(element(place, operand) for place, operand in enumerate(operands)), **named)


ELEMENTWISE: dict[str, Elementwise] = {}


def elementwise(*names: str, **properties: Any) -> Callable[[Function], Function]:
    """Register a function for the overloads `name.overload`, or for all pointwise overloads of `name`."""

    def register(function: Function) -> Function:
        entry = Elementwise(function, **properties)
        for name in names:
            packet_name, _, chosen = name.partition(".")
            packet = getattr(aten, packet_name)
            ELEMENTWISE[packet_name] = entry
            for overload in [chosen] if chosen else _TENSOR_OVERLOADS.intersection(packet.overloads()):
                rule(getattr(packet, overload))(entry)
        return function

    return register


_TENSOR_OVERLOADS = {"default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"}
_TENSOR_OVERLOADS |= {"Tensor_mode", "Scalar_mode"}


def _common_type(operands: Sequence[Any]) -> torch.dtype:
    def example(operand: Any) -> Any:
        if isinstance(operand, View):
            return _example_tensor(operand.dtype, min(operand.ndim, 1))
        if isinstance(operand, Number):
            return const(0, operand.dtype).number
        return 0 if isinstance(operand, Symbolic) else operand

    with real_tensors():
        return torch.result_type(example(operands[0]), example(operands[-1]))


@functools.cache
def _example_tensor(dtype: torch.dtype, ndim: int) -> torch.Tensor:
    return torch.empty((1,) * ndim, dtype=dtype, device="meta")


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

elementwise("mul", wraps_scalars=True)(operator.mul)
elementwise("reciprocal")(lambda x: 1 / x)
elementwise("rsqrt")(lambda x: 1 / apply("sqrt", x))
elementwise("frac")(lambda x: x - apply("trunc", x))
elementwise("sign", "sgn")(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
elementwise("isnan", compares=True)(lambda x: x.ne(x))
elementwise("isinf", compares=True)(lambda x: apply("abs", x).eq(math.inf) if x.dtype.is_floating_point else FALSE)
elementwise("addcmul")(lambda x, a, b, value=1: x + a * value * b)
elementwise("addcdiv")(lambda x, a, b, value=1: x + a * value / b)
rule(fma)(Elementwise(lambda a, b, c: a * b + c))
elementwise("where.self", conditions=(0,), is_logical=True)(where)
elementwise("masked_fill", conditions=(1,), is_logical=True)(lambda x, mask, value: where(mask, value, x))
elementwise("add", rounds_scalars_on_cpu=True, wraps_scalars=True)(lambda x, y, alpha=1: x + y * alpha)
elementwise("sub", rounds_scalars_on_cpu=True, wraps_scalars=True)(lambda x, y, alpha=1: x - y * alpha)
elementwise("rsub", rounds_scalars_on_cpu=True)(lambda x, y, alpha=1: y - x * alpha)
elementwise("clamp_min")(lambda x, low: clamp(x, low, None))
elementwise("clamp_max")(lambda x, high: clamp(x, None, high))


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


@elementwise("pow", rounds_scalars=True)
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


def _truncating_division(b: Builder, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Quotient and remainder of integers."""
    if b.device.type == "cpu":
        b.check(y.ne(0), RuntimeError, "ZeroDivisionError")
    # Hardware traps on a zero divisor, and on the least integer divided by -1.
    negates = y.eq(-1) if y.dtype.is_signed else FALSE
    divisor = where(y.eq(0) | negates, 1, y)
    return where(negates, -x, x / divisor), apply("fmod", x, divisor)


def _needs_rounding_down(remainder: Expr, divisor: Expr) -> Expr:
    return remainder.ne(0) & apply("xor", remainder < 0, divisor < 0)


@elementwise("fmod", rounds_scalars=True, may_raise=True)
def _fmod(b: Builder, x: Expr, y: Expr) -> Expr:
    return apply("fmod", x, y) if x.dtype.is_floating_point else _truncating_division(b, x, y)[1]


@elementwise("remainder", rounds_scalars=True, may_raise=True)
def _remainder(b: Builder, x: Expr, y: Expr) -> Expr:
    remainder = _fmod(b, x, y)
    return where(_needs_rounding_down(remainder, y), remainder + y, remainder)


@elementwise("floor_divide", may_raise=True)
def _floor_divide(b: Builder, x: Expr, y: Expr) -> Expr:
    if not x.dtype.is_floating_point:
        quotient, remainder = _truncating_division(b, x, y)
        return where(_needs_rounding_down(remainder, y), quotient - 1, quotient)
    # As in Python: floor(x / y) is one too large where the division rounds up to a whole number.
    remainder = apply("fmod", x, y)
    quotient = (x - remainder) / y - _needs_rounding_down(remainder, y).to(x.dtype)
    whole = apply("floor", quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(y.eq(0), x / y, where(quotient.eq(0), apply("copysign", const(0, x.dtype), x / y), whole))


@elementwise("div", wraps_scalars=True, may_raise=True)
def _divide(b: Builder, x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return x / y
    require(b.out.dtype == x.dtype)  # In half precision eager rounds the quotient before it truncates.
    if rounding_mode == "floor":
        return _floor_divide(b, x, y)
    return apply("trunc", x / y) if x.dtype.is_floating_point else _truncating_division(b, x, y)[0]


def _shift(name: str, x: Expr, count: Expr) -> Expr:
    require(not x.dtype.is_floating_point)
    is_valid = (count >= 0) & (count < torch.iinfo(x.dtype).bits)
    shifted_out = -(x < 0).to(x.dtype) if name == "shr" else const(0, x.dtype)
    return where(is_valid, apply(name, x, where(is_valid, count, 0)), shifted_out)


elementwise("bitwise_left_shift", "__lshift__")(functools.partial(_shift, "shl"))
elementwise("bitwise_right_shift", "__rshift__")(functools.partial(_shift, "shr"))
