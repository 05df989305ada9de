"""Bounds on symbolic integers, which tell what a kernel can compute in 64 bits.

Python's integers are unbounded, and torch traces them as the same symbols as sizes. What bounds a size is the memory
behind its tensor, so the only facts used here are the layouts of the graph's tensors.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph

from ..compat import symbols
from ..compat.fakes import is_strided
from ..compat.pure_trace import tree_leaves
from .exact_division import expression_of

INT64_LIMIT = 2**63
_MOST_ELEMENTS = 2**48  # No address space holds more.

# A coefficient, and the power of each symbolic factor.
Term = tuple[int, Counter[Any]]


class Magnitudes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._bounds: dict[Any, float] = {}

    def fits(self, expression: Any) -> bool:
        """Whether the sympy expression is known to fit in a signed 64-bit integer."""
        return self._bound(expression) < INT64_LIMIT

    def _bound(self, expression: Any) -> float:
        if expression not in self._bounds:
            self._bounds[expression] = sum(abs(c) * self._product_bound(factors) for c, factors in _terms(expression))
        return self._bounds[expression]

    def _product_bound(self, factors: Counter[Any]) -> float:
        if not factors:
            return 1
        by_memory = (_MOST_ELEMENTS // coefficient for coefficient, extent in self._extents if factors <= extent)
        return min([math.prod(map(self._factor_bound, factors.elements())), *by_memory])

    def _factor_bound(self, factor: Any) -> float:
        if factor.is_Add:
            return self._bound(factor)
        if isinstance(factor, symbols.Mod | symbols.PythonMod):
            return self._bound(factor.args[1])
        if isinstance(factor, symbols.FloorDiv):
            dividend, divisor = factor.args
            return self._bound(dividend) / (abs(int(divisor)) if divisor.is_Integer else 1) + 1
        if isinstance(factor, symbols.Min | symbols.Max):
            return max(map(self._bound, factor.args))
        return _MOST_ELEMENTS if any(factor in extent for _, extent in self._extents) else math.inf

    @functools.cached_property
    def _extents(self) -> list[Term]:
        """Products that are no larger than the number of elements, a stride or the offset of some tensor."""
        values = (value for node in self._graph.nodes for value in tree_leaves(node.meta.get("val")))
        tensors = [value for value in values if is_strided(value) and not value.is_nested]
        products = {tuple(map(_expression, tensor.shape)) for tensor in tensors}
        products |= {(_expression(n),) for tensor in tensors for n in (*tensor.stride(), tensor.storage_offset())}
        return [term for product in products for term in _expanded(product) if term[1]]


def _expression(number: int | torch.SymInt) -> Any:
    return expression_of(number) if isinstance(number, torch.SymInt) else number


def _terms(expression: Any) -> list[Term]:
    if isinstance(expression, int):
        return [(expression, Counter())]
    terms = []
    for term in expression.args if expression.is_Add else [expression]:
        coefficient, rest = term.as_coeff_Mul()
        factors: Counter[Any] = Counter()
        for factor in rest.args if rest.is_Mul else [rest] * (rest != 1):
            base, power = factor.args if factor.is_Pow and factor.exp.is_Integer and factor.exp > 0 else (factor, 1)
            factors[base] += int(power)
        terms.append((math.ceil(coefficient) if coefficient > 0 else math.floor(coefficient), factors))
    return terms


def _expanded(product: tuple[Any, ...]) -> Iterator[Term]:
    """The terms of a product of sizes. A difference is left out, since both of its sides may be huge."""
    choices = []
    for terms in map(_terms, product):
        symbolic = [term for term in terms if term[1]]
        if all(coefficient > 0 for coefficient, _ in symbolic):
            choices.append(symbolic or [(max(terms[0][0], 1), Counter())])
    for chosen in itertools.product(*choices):
        yield math.prod(coefficient for coefficient, _ in chosen), sum((factors for _, factors in chosen), Counter())
