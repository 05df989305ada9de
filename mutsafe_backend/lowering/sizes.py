"""From torch's symbolic sizes to indices. Only this module, `exact_division` and `magnitudes` handle sympy."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph

from ..compat import symbols
from ..ir import arithmetic
from ..ir.index import Index, Symbol, product, total
from ..ir.layout import Layout
from ..ir.program import Path
from .exact_division import expression_of, known_divisor
from .magnitudes import INT64_LIMIT, Magnitudes


class UnknownSize(Exception):
    """A size that cannot be computed from the symbols known so far, or not in 64 bits by the index algebra."""


class Sizes:
    """The symbols of one graph. A number that may overflow in a kernel is left to Python, and becomes a symbol."""

    def __init__(self, graph: Graph) -> None:
        self._magnitudes = Magnitudes(graph)
        self._known: dict[Any, Index] = {}
        self._bound: set[Any] = set()  # The expressions that have a symbol of their own.
        self._names = (f"s{number}" for number in itertools.count())

    def index(self, number: int | torch.SymInt) -> Index:
        return int(number) if isinstance(number, int) else self._convert(expression_of(number))

    def exact_index(self, number: torch.SymInt) -> Index:
        """The index for a number that is no size of a tensor, and so need not fit in 64 bits."""
        expression = expression_of(number)
        if not (expression.is_Integer or expression in self._bound or self._magnitudes.fits(expression)):
            raise UnknownSize(expression)
        return self._convert(expression)

    def may_need_65_bits(self, number: torch.SymInt) -> bool:
        """Whether to expect an unsigned 64-bit number, such as a hash. ATen takes those, and kernels do not."""
        expression = expression_of(number)
        is_masked = any(abs(atom) >= INT64_LIMIT for atom in expression.atoms() if atom.is_Integer)
        is_large = abs(symbols.typical_value(number)) >= INT64_LIMIT
        return (is_masked or is_large) and not self._magnitudes.fits(expression)

    def layout(self, tensor: torch.Tensor) -> Layout:
        """The tensor's sizes and strides, counted from its first element."""
        return Layout(tuple(map(self.index, tensor.shape)), tuple(map(self._stride, tensor.stride())))

    def distance(self, start: torch.Tensor, tensor: torch.Tensor) -> Index:
        """How many bytes after `start` in their storage `tensor` begins."""
        return self.index(tensor.storage_offset() * tensor.itemsize - start.storage_offset() * start.itemsize)

    def bind(self, found: list[tuple[Path, Any]]) -> dict[Symbol, Path]:
        """Give a symbol to every size in these traced objects that cannot be computed, to be read off the real ones."""
        numbers = [entry for path, traced in found for entry in _symbolic_numbers(path, traced)]
        bound = {}
        # Plain symbols go first, since the compound sizes may then be computed.
        for path, number, is_size in sorted(numbers, key=lambda entry: not expression_of(entry[1]).is_Symbol):
            try:
                self.index(number) if is_size else self.exact_index(number)
            except UnknownSize:
                # A multiple of 4 becomes 4 * s, so that dividing it is exact in the algebra too.
                divisor = known_divisor(number)
                symbol = self._new_symbol(number, divisor, is_size)
                self._known[expression_of(number)] = symbol * divisor
                self._bound.add(expression_of(number))
                bound[symbol] = path if divisor == 1 else (*path, ("__floordiv__", divisor))
        return bound

    def _new_symbol(self, number: torch.SymInt, divisor: int, is_size: bool) -> Symbol:
        lower = symbols.lower_bound(number)
        lower = max(lower or 0, 0) if is_size else lower
        hint = symbols.typical_value(number) // divisor
        return Symbol(next(self._names), None if lower is None else -(-lower // divisor), hint)

    def _stride(self, number: int | torch.SymInt) -> Index:
        if isinstance(number, int):
            return number
        # Torch multiplies strides by max(1, size). Where that differs from the size, there are no elements.
        expression = expression_of(number)
        if expression not in self._known:
            expression = expression.replace(_is_at_least_one, lambda clamp: clamp.args[clamp.args[0] == 1])
        return self._convert(expression)

    def _convert(self, expression: Any) -> Index:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            self._known[expression] = self._compute(expression)
        return self._known[expression]

    def _compute(self, expression: Any) -> Index:
        operands = list(map(self._convert, expression.args))
        if expression.is_Add:
            return total(operands)
        if expression.is_Mul:
            return product(operands)
        if expression.is_Pow and isinstance(operands[1], int) and operands[1] > 0:
            return product([operands[0]] * operands[1])
        # Sums and products may wrap on the way to a result that fits. The operations below may not.
        if not all(map(self._magnitudes.fits, expression.args)):
            raise UnknownSize(expression)
        if isinstance(expression, symbols.Min | symbols.Max):
            pick = arithmetic.minimum if isinstance(expression, symbols.Min) else arithmetic.maximum
            return functools.reduce(pick, operands)
        if isinstance(expression, symbols.FloorDiv | symbols.Mod | symbols.PythonMod) and arithmetic.less(
            0, operands[1]
        ):
            quotient, remainder = arithmetic.divide(*operands)
            return quotient if isinstance(expression, symbols.FloorDiv) else remainder
        raise UnknownSize(expression)


def _is_at_least_one(expression: Any) -> bool:
    return isinstance(expression, symbols.Max) and len(expression.args) == 2 and 1 in expression.args


def _symbolic_numbers(path: Path, traced: Any) -> Iterator[tuple[Path, torch.SymInt, bool]]:
    if isinstance(traced, torch.SymInt):
        yield path, traced, False
    elif isinstance(traced, torch.Tensor) and not traced.is_nested:
        numbers: list[tuple[Any, Any]] = [(("size", dim), size) for dim, size in enumerate(traced.shape)]
        if traced.layout == torch.strided:
            numbers += [(("stride", dim), stride) for dim, stride in enumerate(traced.stride())]
            numbers.append((("storage_offset",), traced.storage_offset()))
        yield from (((*path, step), number, True) for step, number in numbers if isinstance(number, torch.SymInt))
