"""What a shape environment knows, and the guards that compiling adds to it."""

from collections.abc import Sequence
from typing import Any

import sympy

Condition = Any  # A relation of sympy's.


class Knowledge:
    """A shape environment's facts at one moment. The values of its symbols in the present call are no part of them."""

    def __init__(self, shape_env: Any) -> None:
        self._env = shape_env
        self._guards = len(shape_env.guards)
        self._ranges, self._replacements = dict(shape_env.var_to_range), dict(shape_env.replacements)

    def __str__(self) -> str:
        env = self._env
        asserted = (each.expr for group in env.deferred_runtime_asserts.values() for each in group)
        facts = [*(guard.expr for guard in env.guards), *asserted, *self._ranges.items(), *self._replacements.items()]
        size_like = getattr(env, "size_like", ())  # Torch 2.16 has none.
        return repr((sorted(map(str, facts)), sorted(map(str, size_like)), env.settings))

    def learnt_since(self) -> list[Condition]:
        """What has been assumed since then of the symbols that Dynamo guards."""
        env = self._env
        conditions = [guard.expr for guard in env.guards[self._guards :]]
        for symbol in filter(_values(env).__contains__, self._ranges):
            if (bounds := env.var_to_range[symbol]) != self._ranges[symbol]:
                conditions += [symbol >= bounds.lower] if bounds.lower.is_Rational else []
                conditions += [symbol <= bounds.upper] if bounds.upper.is_Rational else []
            if (equal := env.replacements.get(symbol)) != self._replacements.get(symbol):
                conditions.append(sympy.Eq(symbol, equal))
        return conditions

    def present_sizes(self) -> list[Condition]:
        """What holds only for a call with the present one's integers."""
        values = _values(self._env)
        return [
            sympy.Eq(each, values[each], evaluate=False) for each in self._ranges if each.is_integer and each in values
        ]

    @property
    def has_symbols(self) -> bool:
        return bool(self._ranges)

    def holds(self, conditions: Sequence[Condition]) -> bool:
        """Whether the present call satisfies the conditions. One on a symbol that it lacks is not satisfied."""
        return all(each.xreplace(_values(self._env)) is sympy.true for each in conditions)

    def assume(self, conditions: Sequence[Condition]) -> None:
        """Have Dynamo guard conditions that hold."""
        for each in conditions:
            self._env.evaluate_expr(each)


def _values(shape_env: Any) -> dict[Any, Any]:
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
