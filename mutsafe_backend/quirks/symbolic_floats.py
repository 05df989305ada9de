"""Fixes for the pass of AOTAutograd that turns arithmetic on a symbolic float into arithmetic on tensors.

The pass holds integers in float32, fails on a remainder, and compares in float64. It takes the `Tensor` overloads of
arithmetic and the `Scalar` overloads of comparisons, so the other overloads leave a number to Python. A float argument
that is left to Python is specialised, and so the pass keeps what it computes exactly.
"""

from typing import Any

import torch
from torch import SymFloat, Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..compat import symbols
from ..compat.operators import Operator

aten = torch.ops.aten
_EXACT_IN_FLOAT32 = 2**24


def overloads(names: str, pure: str, out: str) -> list[Operator]:
    """The pure, in-place and `out=` forms of these operators."""
    forms = (("", pure), ("_", pure), ("", out))
    return [getattr(getattr(aten, name + suffix), overload) for name in names.split() for suffix, overload in forms]


def arithmetic(operator: Operator, named: dict[str, Any]) -> Any:
    x, other = named["self"], named["other"]
    if isinstance(x, SymFloat) and isinstance(other, Tensor) and _needs_python(x):
        return operator(**named | {"self": _as_tensor(x, other)})
    if isinstance(x, Tensor) and isinstance(other, SymFloat) and _needs_python(other):
        if "out" in named:
            return operator(**named | {"other": _as_tensor(other, x)})
        return operator.overloadpacket.Scalar(**named)
    return NotImplemented


def comparison(operator: Operator, named: dict[str, Any]) -> Any:
    x, number = named["self"], named["other"]
    if not isinstance(number, SymFloat):
        return NotImplemented
    if operator._schema.is_mutable or _needs_python(number):
        of_tensors = getattr(operator.overloadpacket, "Tensor_out" if "out" in named else "Tensor")
        return of_tensors(**named | {"other": _as_tensor(number, x)})
    # A float64 scalar tensor gives way, as a number does, only to a float tensor that has dimensions.
    if (dtype := _common_type(x)) != x.dtype:
        x = aten._to_copy(x, dtype=dtype)
    return operator(x, number) if x.ndim else aten.clone(aten.squeeze(operator(aten.unsqueeze(x, 0), number), 0))


def _common_type(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() or x.is_complex() else torch.get_default_dtype()


def _as_tensor(number: SymFloat, beside: Tensor) -> Tensor:
    return aten._to_copy(aten.scalar_tensor(number, dtype=torch.float64, device="cpu"), dtype=_common_type(beside))


def _needs_python(number: SymFloat) -> bool:
    """Whether the pass may get this number wrong. Where integers meet float arguments, it guards on their size."""
    expression, shape_env = number.node.expr, number.node.shape_env
    integers = _integer_parts(expression)
    if expression.has(symbols.PythonMod) or free_unbacked_symbols(integers):
        return True
    if all(symbol.is_integer for symbol in expression.free_symbols):
        return bool(integers)
    limits = (limit for part in integers for limit in (part >= -_EXACT_IN_FLOAT32, part <= _EXACT_IN_FLOAT32))
    assert shape_env
    return not all(map(shape_env.evaluate_expr, limits))


def _integer_parts(expression: Any) -> list[Any]:
    """The subexpressions that are computed from symbolic integers alone, and are integers."""
    parts = [part for operand in expression.args for part in _integer_parts(operand)]
    is_whole = expression.free_symbols and all(each.is_integer for each in expression.free_symbols)
    return [*parts, expression] if is_whole and getattr(expression, "is_integer", False) else parts
