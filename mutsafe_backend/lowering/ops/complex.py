"""Complex numbers, as pairs of real ones. A complex value has one more loop, over the two parts of an element.

A real operand is promoted first, as in eager. So its imaginary zero takes part, and turns an infinity into NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...ir.expr import Expr, apply, below, const, where
from ...ir.index import Var
from ...ir.layout import Layout, axes
from ...ir.values import View
from ..builder import Builder, Over, fits
from ..table import COMPLEX_RULES, RULES, aten, prims, require, require_unpinned
from .elementwise import pointwise_overloads


@dataclass(frozen=True)
class Complex:
    real: Expr
    imag: Expr

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's algorithm, which scales by the divisor's larger part."""
        is_flat = _abs(other.real) >= _abs(other.imag)
        large, small = where(is_flat, other.real, other.imag), where(is_flat, other.imag, other.real)
        ratio = small / large
        scale = 1 / (large + small * ratio)
        flat = Complex(self.real + self.imag * ratio, self.imag - self.real * ratio)
        steep = Complex(self.real * ratio + self.imag, self.imag * ratio - self.real)
        by_zero = Complex(self.real / _abs(large), self.imag / _abs(small))
        return _choose(large.eq(0) & small.eq(0), by_zero, _choose(is_flat, flat, steep).scaled(scale))

    def scaled(self, factor: Expr) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def constant(self, real: float, imag: float = 0) -> Complex:
        return Complex(const(real, self.real.dtype), const(imag, self.real.dtype))

    def equals(self, other: Complex) -> Expr:
        return self.real.eq(other.real) & self.imag.eq(other.imag)

    @property
    def magnitude(self) -> Expr:
        """The hypotenuse. Scaling by a power of two keeps the squares in range, and rounds nothing."""
        a, b = _abs(self.real), _abs(self.imag)
        limit, step = (2.0**60, 2.0**-88) if a.dtype == torch.float32 else (2.0**500, 2.0**-600)
        is_huge, is_tiny = (a > limit) | (b > limit), (a < 1 / limit) & (b < 1 / limit)
        scale, back = (where(is_huge, x, where(is_tiny, 1 / x, const(1, a.dtype))) for x in (step, 1 / step))
        x, y = a * scale, b * scale
        return where(a.eq(math.inf) | b.eq(math.inf), math.inf, apply("sqrt", x * x + y * y) * back)


def _abs(x: Expr) -> Expr:
    return apply("abs", x)


def _choose(condition: Expr, then: Complex, otherwise: Complex) -> Complex:
    return Complex(where(condition, then.real, otherwise.real), where(condition, then.imag, otherwise.imag))


def _exp(z: Complex) -> Complex:
    """The exponential, with C's results for infinities. It overflows only where a part of the result does."""
    limit = 80 if z.real.dtype == torch.float32 else 700
    is_large = z.real > limit
    turn = Complex(apply("cos", z.imag), apply("sin", z.imag))
    result = turn.scaled(apply("exp", where(is_large, z.real - limit, z.real)))
    result = result.scaled(where(is_large, const(math.exp(limit), z.real.dtype), 1))
    has_no_angle = turn.real.ne(turn.real)
    result = _choose(has_no_angle & z.real.eq(-math.inf), z.constant(0), result)
    real = where(has_no_angle & z.real.eq(math.inf), math.inf, result.real)
    return Complex(real, where(z.imag.eq(0), z.imag, result.imag))


def _sign(z: Complex) -> Complex:
    return _choose(z.equals(z.constant(0)), z.constant(0), Complex(z.real / z.magnitude, z.imag / z.magnitude))


def _part(x: View, part: int) -> View:
    whole = x.as_real()
    return replace(whole, layout=Layout(x.sizes, whole.layout.strides[:-1], whole.layout.offset + part))


def _element(b: Builder, operand: Any, dtype: torch.dtype) -> Complex:
    """An operand's element at the result's own coordinates, with parts of the type `dtype`."""
    at = axes(b.out.sizes)
    if isinstance(operand, complex):
        require(fits(operand.real, dtype) and fits(operand.imag, dtype))
        return Complex(const(operand.real, dtype), const(operand.imag, dtype))
    if not (isinstance(operand, View) and operand.dtype.is_complex):
        return Complex(b.load(operand, at, dtype), const(0, dtype))
    require(operand.value.device == b.device)
    real, imag = (b.load(_part(operand, part), at, dtype) for part in (0, 1))
    return Complex(real, -imag if operand.conjugated else imag)


def _parts_loop(out: View) -> Var:
    loop = axes(out.as_real().sizes)[-1]
    assert isinstance(loop, Var)
    return loop


def _body(out: View, result: Complex | Expr) -> Expr:
    require(isinstance(result, Complex) == out.dtype.is_complex)
    return where(below(_parts_loop(out), 1), result.real, result.imag) if isinstance(result, Complex) else result


def _pointwise(name: str, function: Callable[..., Complex | Expr]) -> None:
    """Registers a function of complex operands. With a real result, it takes only operands of one type."""

    def lower(b: Builder, *operands: Any, **keywords: Any) -> Expr:
        types = {b.out.dtype} if b.out.dtype.is_complex else {x.dtype for x in operands if isinstance(x, View)}
        require(len(types) == 1 and keywords.pop("rounding_mode", None) is None)
        dtype = types.pop().to_real()
        return _body(b.out, function(*(_element(b, x, dtype) for x in (*operands, *keywords.values()))))

    COMPLEX_RULES.update(dict.fromkeys(pointwise_overloads(name), lower))


_pointwise("add", lambda x, y, alpha: x + alpha * y)
_pointwise("sub", lambda x, y, alpha: x + -alpha * y)
_pointwise("rsub", lambda x, y, alpha: y + -alpha * x)
_pointwise("mul", lambda x, y: x * y)
_pointwise("div", lambda x, y: x / y)
_pointwise("addcmul", lambda x, y, z, value: x + value * y * z)
_pointwise("reciprocal", lambda x: x.constant(1) / x)
_pointwise("_conj_physical", lambda x: Complex(x.real, -x.imag))
_pointwise("exp", _exp)
_pointwise("sgn", _sign)
_pointwise("abs", lambda x: x.magnitude)
_pointwise("angle", lambda x: apply("atan2", x.imag, x.real))
_pointwise("eq", Complex.equals)
_pointwise("ne", lambda x, y: ~x.equals(y))
_pointwise("isnan", lambda x: ~x.equals(x))
_pointwise("complex", lambda x, y: Complex(x.real, y.real))
_pointwise("polar", lambda r, angle: Complex(apply("cos", angle.real), apply("sin", angle.real)).scaled(r.real))


def _complex_rule(*operators: Any) -> Callable[[Callable[..., Complex]], None]:
    """Registers a rule with a complex result. It gets the builder, a way to load operands, and the arguments."""

    def register(function: Callable[..., Complex]) -> None:
        def lower(b: Builder, *args: Any, **options: Any) -> Expr:
            require(b.out.dtype.is_complex)
            require_unpinned(options)
            return _body(b.out, function(b, functools.partial(_element, b, dtype=b.out.dtype.to_real()), *args))

        COMPLEX_RULES.update(dict.fromkeys(operators, lower))

    return register


def _convert(b: Builder, load: Callable[[Any], Complex], x: Any, *dtype: Any) -> Complex:
    if isinstance(x, View):
        b.history.note_copy(b.out.value, x)
    return load(x)


def _negate(b: Builder, load: Callable[[Any], Complex], x: View) -> Complex:
    """A CPU's vector code subtracts from zero. That leaves a zero part positive, which matters on a branch cut."""
    return load(0) + -load(x) if b.device.type == "cpu" else -load(x)


def _power(b: Builder, load: Callable[[Any], Complex], x: View, exponent: Any) -> Complex:
    require(isinstance(exponent, int | float) and exponent in (2, 3) and b.device.type == "cpu")
    return load(x) * load(x) if exponent == 2 else load(x) * load(x) * load(x)


_complex_rule(aten.clone.default, aten._to_copy.default, prims.convert_element_type.default)(_convert)
_complex_rule(aten.copy.default)(lambda b, load, target, source, non_blocking: _convert(b, load, source))
_complex_rule(aten.neg.default)(_negate)
_complex_rule(aten.pow.Tensor_Scalar)(_power)
_complex_rule(aten.where.self)(
    lambda b, load, condition, x, y: _choose(b.load(condition, axes(b.out.sizes), torch.bool), load(x), load(y))
)
_complex_rule(aten.masked_fill.Scalar)(
    lambda b, load, x, mask, value: _choose(b.load(mask, axes(b.out.sizes), torch.bool), load(value), load(x))
)
_complex_rule(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)(
    lambda b, load, *shape: load(0)
)
_complex_rule(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(lambda b, load, *shape: load(1))
_complex_rule(
    aten.full.default, aten.full_like.default, aten.scalar_tensor.default, aten.fill.Scalar, aten.fill.Tensor
)(lambda b, load, *shape_then_value: load(shape_then_value[-1]))


def _by_parts(operator: Any, b: Builder, data: View | list[View], *args: Any, **keywords: Any) -> Expr | Over:
    """Applies a linear operator's own rule to the real parts of its first operand, and then to the imaginary ones."""
    (out,), tensors = b.results, data if isinstance(data, list) else [data]
    assert out
    require(all(x.dtype == out.dtype and x.value.device == b.device for x in tensors) and out.dtype.is_complex)
    tensors = [_resolved(b, x) for x in tensors]
    results: list[Any] = []
    for part in (0, 1):
        b.results, parts = [_part(out, part)], [_part(x, part) for x in tensors]
        result = RULES[operator](b, parts if isinstance(data, list) else parts[0], *args, **keywords)
        results.append(b.load(result, axes(out.sizes)) if isinstance(result, View) else result)
    b.results = [out]
    if isinstance(results[0], Over):
        return Over((*results[0].loops, _parts_loop(out)), _body(out, Complex(*(each.body for each in results))))
    return _body(out, Complex(*results))


def _resolved(b: Builder, x: View) -> View:
    """A view of the same numbers that is not lazily conjugated."""
    if not x.conjugated:
        return x
    require(x.layout.numel != 0)
    real, imag = (b.load(_part(x, part), axes(x.sizes)) for part in (0, 1))
    return b.define(b.temporary(x.dtype, Layout.contiguous(x.sizes)), _body(x, Complex(real, -imag)))


def _pad(b: Builder, x: View, padding: Any, value: Any) -> Expr | Over:
    require(isinstance(value, int | float) and value == 0)
    return _by_parts(aten.constant_pad_nd.default, b, x, padding, value)


COMPLEX_RULES[aten.constant_pad_nd.default] = _pad
for _operator in (
    *(aten.cat.default, aten.stack.default, aten.roll.default, aten.flip.default, aten.slice_backward.default),
    *(aten.select_backward.default, aten.index.Tensor, aten.index_select.default, aten.gather.default),
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim),
):
    COMPLEX_RULES[_operator] = functools.partial(_by_parts, _operator)
