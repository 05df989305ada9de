"""Indices as numbers, once a call has given the symbols their values."""

import math
from collections.abc import Mapping

from ...ir.index import Atom, Binary, FloorDiv, Index, Lookup, Min, Mod, Symbol, Var, terms_of

Sizes = Mapping[Symbol, int]


def evaluate(index: Index, sizes: Sizes) -> int:
    """The value of an index that depends on no loop."""
    match index:
        case int():
            return index
        case Symbol():
            return sizes[index]
        # A divisor is zero only where some extent is, and then nothing uses the quotient.
        case FloorDiv(left, right):
            return evaluate(left, sizes) // (evaluate(right, sizes) or 1)
        case Mod(left, right):
            return evaluate(left, sizes) % (evaluate(right, sizes) or 1)
        case Min(left, right):
            return min(evaluate(left, sizes), evaluate(right, sizes))
    return sum(c * math.prod(evaluate(atom, sizes) for atom in monomial) for monomial, c in terms_of(index).items())


def peak(index: Index, sizes: Sizes) -> int:
    """A bound on the magnitude of every number that comes up while `index` is computed, in any iteration."""
    atoms = (atom for monomial in terms_of(index) for atom in monomial)
    operands = (operand for atom in atoms if isinstance(atom, Binary) for operand in (atom.left, atom.right))
    return max([_magnitude(index, sizes), *(peak(operand, sizes) for operand in operands)])


def _magnitude(index: Index, sizes: Sizes) -> int:
    terms = terms_of(index).items()
    return sum(abs(c) * math.prod(max(_atom_magnitude(atom, sizes), 1) for atom in monomial) for monomial, c in terms)


def _atom_magnitude(atom: Atom, sizes: Sizes) -> int:
    match atom:
        case Var(_, extent) | Lookup(_, extent) | Mod(_, extent):
            return evaluate(extent, sizes) - 1
        case FloorDiv(left, right):
            return _magnitude(left, sizes) // (evaluate(right, sizes) or 1) + 1
        case Min(left, right):
            return max(_magnitude(left, sizes), _magnitude(right, sizes))
    return abs(evaluate(atom, sizes))
