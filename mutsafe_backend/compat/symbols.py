"""What torch's shape environment knows about a symbolic number. Nothing here adds a guard."""

from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

__all__ = ["FloorDiv", "Max", "Min", "Mod", "PythonMod"]

_TYPICAL_DATA_DEPENDENT_SIZE = 1024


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
