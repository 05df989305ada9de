"""What torch's shape environment knows about a symbolic number. Nothing here adds a guard."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

__all__ = ["FloorDiv", "Max", "Min", "Mod", "PythonMod"]

_TYPICAL_DATA_DEPENDENT_SIZE = 1024
_OPERATORS = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    PythonMod: operator.mod,
    Max: torch.sym_max,
    Min: torch.sym_min,
}


def lower_bound(number: Any) -> int | None:
    """A lower bound of a symbolic integer that holds from the moment it exists, or None."""
    shape_env, expression = number.node.shape_env, number.node.expr
    bounds = shape_env.bound_sympy(expression)  # None for the ragged size of a nested tensor.
    if bounds is None or not bounds.lower.is_Integer:
        return None
    # The range of a data-dependent number comes from assertions that run after it is read.
    is_backed = not any(map(shape_env.is_unbacked_symint, expression.free_symbols))
    return int(bounds.lower) if is_backed else None


def zero_remainders(number: Any) -> frozenset[Any]:
    """The remainders that guards have shown to be zero. Those of data-dependent numbers hold too late to count."""
    env = number.node.shape_env
    return frozenset(fact for fact in env.divisible if not any(map(env.is_unbacked_symint, fact.free_symbols)))


def typical_value(number: Any) -> int:
    hint = number.node.hint
    return _TYPICAL_DATA_DEPENDENT_SIZE if hint is None or isinstance(hint, torch.SymInt) else int(hint)


def expression_of(value: Any) -> Any:
    """A key that is equal for equal integers, symbolic or not, and None for any other value."""
    return value.node.expr if isinstance(value, torch.SymInt) else value if isinstance(value, int) else None


def evaluated(value: Any, sizes: Mapping[Any, int]) -> Any:
    """A symbolic integer as a plain one, if `sizes` has all its symbols. Any other value is returned as it is."""
    if isinstance(value, torch.SymInt) and value.node.expr.free_symbols <= sizes.keys():
        return int(value.node.expr.subs(sizes))
    return value


def in_python_operators(number: Any, known: Mapping[Any, Any], call: Callable[..., Any]) -> Any:
    """Build an integer from `known` expressions by `call(function, left, right)`. None if it cannot be built so."""

    def build(expression: Any) -> Any:
        if isinstance(expression, int | sympy.Integer):
            return int(expression)
        if expression in known or type(expression) not in _OPERATORS:
            return known.get(expression)
        operands = list(map(build, expression.args))
        function = _OPERATORS[type(expression)]
        return None if None in operands else functools.reduce(functools.partial(call, function), operands)

    return build(expression_of(number))
