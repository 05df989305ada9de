"""Ranges, proofs, division and substitution on indices.

Every predicate answers True only for what holds at all sizes; False means "not proven".
"""

import functools
from collections.abc import Mapping
from typing import Any

from .index import (
    Atom,
    Binary,
    FloorDiv,
    Index,
    Lookup,
    Min,
    Mod,
    Monomial,
    Symbol,
    Var,
    Within,
    atoms_of,
    by_varying_part,
    from_terms,
    is_wrapped,
    leaves_of,
    monomial_order,
    product,
    terms_of,
    total,
    varies,
)

Range = tuple[Index, Index]
_remember = functools.lru_cache(maxsize=1 << 14)


@_remember
def bounds(index: Index) -> Range | None:
    """The least and the greatest value over all loop iterations, in terms of symbols alone."""
    if not varies(index):
        return index, index
    if found := _bounds_by_cases(index):
        return found
    low: Index = 0
    high: Index = 0
    for monomial, coefficient in by_varying_part(index).items():
        ranges = [found for atom in monomial if (found := _atom_bounds(atom))]
        if len(ranges) < len(monomial) or (len(ranges) > 1 and not all(nonnegative(least) for least, _ in ranges)):
            return None
        least, most = (coefficient * product(ends[side] for ends in ranges) for side in (0, 1))
        if monomial and not nonnegative(coefficient):
            if not nonnegative(-coefficient):
                return None
            least, most = most, least
        low, high = low + least, high + most
    return low, high


def _bounds_by_cases(index: Index) -> Range | None:
    """Bounds for an index with a minimum whose loops are in its other terms too, where they may cancel."""
    for monomial, factor in by_varying_part(index).items():
        if len(monomial) == 1 and isinstance(atom := monomial[0], Min):
            rest = index - factor * atom
            pick = minimum if nonnegative(factor) else maximum if nonnegative(-factor) else None
            if pick and any(leaf.varies and leaf in atom.leaves for leaf in leaves_of(rest)):
                a, b = (bounds(rest + factor * operand) for operand in (atom.left, atom.right))
                return a and b and (pick(a[0], b[0]), pick(a[1], b[1]))
    return None


def _atom_bounds(atom: Atom) -> Range | None:
    match atom:
        case Var(_, extent) | Lookup(_, extent) | Mod(_, extent) | Within(_, extent):
            return 0, extent - 1
        case FloorDiv(left, right) if inner := bounds(left):
            return floordiv(inner[0], right), floordiv(inner[1], right)
        case Min(left, right) if (a := bounds(left)) and (b := bounds(right)):
            return minimum(a[0], b[0]), minimum(a[1], b[1])
    return None


@_remember
def nonnegative(index: Index) -> bool:
    if isinstance(index, int):
        return index >= 0
    if index.varies:
        found = bounds(index)
        return found is not None and nonnegative(found[0])
    terms = terms_of(index)
    lowers = {atom: _lower_bound(atom) for monomial in terms for atom in monomial}
    known = {atom: lower for atom, lower in lowers.items() if lower is not None}
    if len(known) == len(lowers):
        # Measured from their lower bounds all atoms are non-negative, so non-negative coefficients suffice.
        shifted = total(c * product(atom + known[atom] for atom in monomial) for monomial, c in terms.items())
        if all(coefficient >= 0 for coefficient in terms_of(shifted).values()):
            return True
    return any(_nonnegative_by_cases(index, atom) for atom in lowers if isinstance(atom, Binary))


def _nonnegative_by_cases(index: Index, atom: Binary) -> bool:
    """Whether `index` is provably nonnegative once `atom` is replaced by what bounds it."""
    terms = terms_of(index)
    if any(monomial.count(atom) > 1 for monomial in terms):
        return False
    factor = from_terms({_without(monomial, (atom,)): c for monomial, c in terms.items() if atom in monomial})
    rest = index - factor * atom
    if isinstance(atom, Min):
        cases = (nonnegative(rest + factor * operand) for operand in (atom.left, atom.right))
        return any(cases) if nonnegative(-factor) else all(cases)
    if not nonnegative(-factor):
        return False
    if isinstance(atom, FloorDiv):
        return isinstance(atom.right, int) and nonnegative(rest * atom.right + factor * atom.left)
    return nonnegative(rest + factor * (atom.right - 1))


def _lower_bound(atom: Atom) -> int | None:
    match atom:
        case Symbol():
            return atom.lower
        case Mod() | Within():
            return 0
        case FloorDiv(left, right) if nonnegative(left):
            return 1 if nonnegative(left - right) else 0
        case Min(left, right) if nonnegative(left) and nonnegative(right):
            return 1 if nonnegative(left - 1) and nonnegative(right - 1) else 0
    return None


def less(a: Index, b: Index) -> bool:
    return nonnegative(b - a - 1)


def in_range(index: Index, extent: Index) -> bool:
    return nonnegative(index) and less(index, extent)


def minimum(a: Index, b: Index) -> Index:
    if nonnegative(b - a):
        return a
    return b if nonnegative(a - b) else Min(*sorted((a, b), key=repr))


def maximum(a: Index, b: Index) -> Index:
    return -minimum(-a, -b)


def within(index: Index, extent: Index) -> Index:
    if extent == 1:
        return 0
    return index if in_range(index, extent) else Within(index, extent)


def floordiv(a: Index, b: Index) -> Index:
    return divide(a, b)[0]


def ceildiv(a: Index, b: Index) -> Index:
    return floordiv(a + b - 1, b)


def mod(a: Index, b: Index) -> Index:
    return divide(a, b)[1]


def exact_quotient(a: Index, b: Index) -> Index | None:
    """The polynomial q with `a == q * b`, if there is one."""
    if b == 0:
        return None
    quotient, remainder = _long_division(a, b)
    return quotient if remainder == 0 else None


@_remember
def divide(a: Index, b: Index) -> tuple[Index, Index]:
    """Floor quotient and remainder, for a positive `b` that is the same in all iterations."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    whole, rest = _split_multiples(a, b)
    for step in (0, -1):
        if rest == 0 or in_range(rest - step * b, b):
            return whole + step, rest - step * b
    # With rest == g*high + low and low in [0, g), a factor g of b cancels: (4*i + j) // 8 is i // 2.
    for monomial, factor in by_varying_part(rest).items():
        if monomial and factor != 1 and less(0, factor) and (cofactor := exact_quotient(b, factor)):
            high, low = _split_multiples(rest, factor)
            if in_range(low, factor):
                quotient, remainder = divide(high, cofactor)
                return whole + quotient, remainder * factor + low
    if isinstance(rest, Mod) and (cofactor := exact_quotient(rest.right, b)):
        quotient, remainder = divide(rest.left, b)
        return whole + mod(quotient, cofactor), remainder
    if isinstance(rest, FloorDiv):
        return whole + floordiv(rest.left, rest.right * b), Mod(rest, b)
    return whole + FloorDiv(rest, b), Mod(rest, b)


def _split_multiples(a: Index, b: Index) -> tuple[Index, Index]:
    """`a` as `whole * b + rest`. A loop's term moves to `whole` entirely or not at all."""
    whole: Index = 0
    for monomial, coefficient in by_varying_part(a).items():
        quotient, remainder = _long_division(coefficient, b)
        if not monomial and isinstance(remainder, int) and isinstance(b, int):
            whole += quotient + remainder // b
        elif not monomial or remainder == 0:
            whole += quotient * product(monomial)
    return whole, a - whole * b


def _long_division(a: Index, b: Index) -> tuple[Index, Index]:
    if isinstance(a, int) and isinstance(b, int):
        return (0, a) if a % b else (a // b, 0)
    lead, lead_coefficient = min(terms_of(b).items(), key=lambda term: monomial_order(term[0]))
    quotient: Index = 0
    while True:
        for monomial, coefficient in terms_of(a).items():
            cofactor = _without(monomial, lead)
            if coefficient % lead_coefficient == 0 and len(cofactor) + len(lead) == len(monomial):
                step = from_terms({cofactor: coefficient // lead_coefficient})
                quotient, a = quotient + step, a - step * b
                break
        else:
            return quotient, a


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    remaining = list(monomial)
    for factor in factors:
        if factor in remaining:
            remaining.remove(factor)
    return tuple(remaining)


def substitute(index: Index, mapping: Mapping[Any, Index], *, unwrap: bool = False) -> Index:
    """Replace atoms, such as loop variables, all at once and simplify. `unwrap` also drops every `Within`."""
    if not (unwrap and is_wrapped(index)) and not any(atom in mapping for atom in atoms_of(index)):
        return index

    def replaced(atom: Atom) -> Index:
        if atom in mapping or not isinstance(atom, Binary):
            return mapping.get(atom, atom)
        left, right = (substitute(part, mapping, unwrap=unwrap) for part in (atom.left, atom.right))
        return left if unwrap and isinstance(atom, Within) else _REBUILD[type(atom)](left, right)

    return _rejoin(total(c * product(map(replaced, monomial)) for monomial, c in terms_of(index).items()))


def _rejoin(index: Index) -> Index:
    """Turn `x // b * b + x % b` back into `x`, which is what a reshape of contiguous data comes to."""
    groups = by_varying_part(index)
    for monomial, coefficient in groups.items():
        if len(monomial) == 1 and isinstance(digit := monomial[0], Mod):
            joined = index + coefficient * (digit.left - digit.right * floordiv(digit.left, digit.right) - digit)
            if _divisions(joined) < _divisions(index):
                return _rejoin(joined)
    return index


def _divisions(index: Index) -> int:
    atoms = (atom for monomial in terms_of(index) for atom in monomial)
    return sum(1 + _divisions(atom.left) for atom in atoms if isinstance(atom, FloorDiv | Mod))


_REBUILD = {FloorDiv: floordiv, Mod: mod, Min: minimum, Within: within}
