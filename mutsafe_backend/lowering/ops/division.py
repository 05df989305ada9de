"""Division in its three roundings, and the two remainders."""

from ...ir.expr import FALSE, Expr, apply, const, where
from ..table import require
from .elementwise import Context, Function, elementwise
from .pointwise import multiply


def _truncating_division(context: Context, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Quotient and remainder of integers."""
    if context.b.device.type == "cpu":
        context.b.check(y.ne(0), RuntimeError, "ZeroDivisionError")
    # Hardware traps on a zero divisor, and on the least integer divided by -1.
    negates = y.eq(-1) if y.dtype.is_signed else FALSE
    divisor = where(y.eq(0) | negates, 1, y)
    return where(negates, -x, x / divisor), apply("fmod", x, divisor)


def _needs_rounding_down(remainder: Expr, divisor: Expr) -> Expr:
    return remainder.ne(0) & apply("xor", remainder < 0, divisor < 0)


@elementwise("fmod", rounds_scalars=True, takes_context=True)
def _fmod(context: Context, x: Expr, y: Expr) -> Expr:
    return apply("fmod", x, y) if x.dtype.is_floating_point else _truncating_division(context, x, y)[1]


@elementwise("remainder", rounds_scalars=True, takes_context=True)
def _remainder(context: Context, x: Expr, y: Expr) -> Expr:
    remainder = _fmod(context, x, y)
    return where(_needs_rounding_down(remainder, y), remainder + y, remainder)


def floored_quotient(x: Expr, y: Expr, over_y: Function) -> Expr:
    """Python's `x // y` for floats, where `over_y` divides a number by `y`.

    `floor(x / y)` would be one too large where the division rounds up to a whole number.
    """
    remainder = apply("fmod", x, y)
    quotient = over_y(x - remainder) - _needs_rounding_down(remainder, y).to(x.dtype)
    whole = apply("floor", quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(y.eq(0), over_y(x), where(quotient.eq(0), apply("copysign", const(0, x.dtype), over_y(x)), whole))


@elementwise("floor_divide", takes_context=True)
def floor_divide(context: Context, x: Expr, y: Expr) -> Expr:
    if x.dtype.is_floating_point:
        return floored_quotient(x, y, lambda dividend: dividend / y)
    quotient, remainder = _truncating_division(context, x, y)
    return where(_needs_rounding_down(remainder, y), quotient - 1, quotient)


@elementwise("div", wraps_scalars=True, takes_context=True)
def divide(context: Context, x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return multiply(x, y) if y is const(1, y.dtype) else x / y
    require(context.dtype == x.dtype)  # In half precision eager rounds the quotient before it truncates.
    if rounding_mode == "floor":
        return floor_divide(context, x, y)
    return apply("trunc", x / y) if x.dtype.is_floating_point else _truncating_division(context, x, y)[0]
