"""Torch's symbolic numbers. Nothing here adds a guard."""

import math
from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

__all__ = [
    "FloorDiv",
    "Max",
    "Min",
    "Mod",
    "PythonMod",
    "expression_of",
    "known_divisor",
    "lower_bound",
    "typical_value",
]

_TYPICAL_DATA_DEPENDENT_SIZE = 1024


def expression_of(number: torch.SymInt) -> Any:
    return number.node.expr


def lower_bound(number: Any) -> int | None:
    """A bound that holds from the moment the number exists."""
    shape_env, expression = number.node.shape_env, number.node.expr
    lower = shape_env.bound_sympy(expression).lower
    if not lower.is_Integer:
        return None
    # The range of a data-dependent number comes from assertions that run after it is read.
    is_backed = not any(map(shape_env.is_unbacked_symint, expression.free_symbols))
    return int(lower) if is_backed else None


def known_divisor(number: Any) -> int:
    """A constant that guards have shown to divide a size, as `view(4, -1)` does."""
    shape_env, expression = number.node.shape_env, number.node.expr
    if not expression.is_Symbol or shape_env.is_unbacked_symint(expression):
        return 1
    facts = (fact.args for fact in shape_env.divisible if isinstance(fact, Mod | PythonMod))
    return math.lcm(*(int(divisor) for dividend, divisor in facts if dividend == expression and divisor.is_Integer))


def typical_value(number: Any) -> int:
    return _TYPICAL_DATA_DEPENDENT_SIZE if number.node.hint is None else int(number.node.hint)
