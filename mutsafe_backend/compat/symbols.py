"""Torch's symbolic numbers. Nothing here adds a guard."""

import functools
from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from .exact_division import Divisibility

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
_divisibility_from = functools.lru_cache(maxsize=16)(Divisibility)


def expression_of(number: torch.SymInt) -> Any:
    expression = number.node.expr
    return _divisibility(number.node.shape_env).cancelled(expression) if expression.has(FloorDiv) else expression


def lower_bound(number: Any) -> int | None:
    """A bound that holds from the moment the number exists."""
    shape_env, expression = number.node.shape_env, number.node.expr
    bounds = shape_env.bound_sympy(expression)  # None for the ragged size of a nested tensor.
    if bounds is None or not bounds.lower.is_Integer:
        return None
    # The range of a data-dependent number comes from assertions that run after it is read.
    is_backed = not any(map(shape_env.is_unbacked_symint, expression.free_symbols))
    return int(bounds.lower) if is_backed else None


def known_divisor(number: Any) -> int:
    """A constant that guards have shown to divide a size, as `view(4, -1)` does."""
    expression = number.node.expr
    return _divisibility(number.node.shape_env).divisors.get(expression, 1) if expression.is_Symbol else 1


def _divisibility(shape_env: Any) -> Divisibility:
    """Facts about data-dependent numbers are left out, since they hold only after their assertions have run."""
    guarded = (fact for fact in shape_env.divisible if not any(map(shape_env.is_unbacked_symint, fact.free_symbols)))
    return _divisibility_from(frozenset(guarded))


def typical_value(number: Any) -> int:
    hint = number.node.hint
    return _TYPICAL_DATA_DEPENDENT_SIZE if hint is None or isinstance(hint, torch.SymInt) else int(hint)
