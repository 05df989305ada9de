"""Cancels the divisions of symbolic sizes that guards have shown to be exact.

Torch traces `view(-1, 64)` with the sizes `n // 64` and `n // (n // 64)`, about which nothing can be proved.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import sympy

from ..compat.symbols import FloorDiv, Mod, PythonMod, zero_remainders


def expression_of(number: Any) -> Any:
    """The expression of a symbolic integer, with its exact divisions cancelled."""
    expression = number.node.expr
    return _divisibility(zero_remainders(number)).cancelled(expression) if expression.has(FloorDiv) else expression


def known_divisor(number: Any) -> int:
    """A constant that guards have shown to divide a size, as `view(4, -1)` does."""
    expression = number.node.expr
    return _divisibility(zero_remainders(number)).divisors.get(expression, 1) if expression.is_Symbol else 1


class Divisibility:
    """What guards have shown about remainders. `divisors` maps products of sizes to constants that divide them."""

    def __init__(self, remainders: Iterable[Any]) -> None:
        self.divisors: dict[Any, int] = {}
        facts = (fact for fact in remainders if isinstance(fact, Mod | PythonMod))
        for fact in sorted(facts, key=lambda fact: (len(fact.atoms(FloorDiv)), str(fact))):
            dividend, divisor = map(self._as_fractions, fact.args)
            factor, monomial = (dividend / divisor).as_coeff_Mul()
            if _is_monomial(monomial):
                self.divisors[monomial] = math.lcm(self.divisors.get(monomial, 1), factor.q)
        self.cancelled = functools.cache(self._cancelled)

    def _cancelled(self, expression: Any) -> Any:
        if not expression.has(FloorDiv):
            return expression
        terms = [self._as_integer(term) for term in sympy.Add.make_args(sympy.expand(self._as_fractions(expression)))]
        return expression if None in terms else sympy.Add(*terms)

    def _as_fractions(self, expression: Any) -> Any:
        if not expression.has(FloorDiv):
            return expression
        if expression.is_Add or expression.is_Mul or expression.is_Pow:
            return expression.func(*map(self._as_fractions, expression.args))
        if isinstance(expression, FloorDiv):
            ratio = self._as_fractions(expression.args[0]) / self._as_fractions(expression.args[1])
            if _is_monomial(ratio.as_coeff_Mul()[1]) and self._as_integer(ratio) is not None:
                return ratio
        return expression.func(*map(self._cancelled, expression.args))

    def _as_integer(self, term: Any) -> Any:
        """The term without a fractional coefficient, or None if it may not be a whole number."""
        factor, rest = term.as_coeff_Mul()
        if not factor.is_Rational or factor.is_Integer:
            return term
        for monomial, divisor in self.divisors.items():
            if divisor % factor.q == 0 and _is_monomial(rest / monomial):
                return factor * divisor * (rest / monomial) * FloorDiv(monomial, divisor)
        return None


_divisibility = functools.lru_cache(maxsize=16)(Divisibility)


def _is_monomial(expression: Any) -> bool:
    powers = (factor.as_base_exp() for factor in sympy.Mul.make_args(expression))
    return expression == 1 or all(base.is_Symbol and power.is_Integer and power > 0 for base, power in powers)
