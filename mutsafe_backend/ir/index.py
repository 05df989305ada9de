"""Integer expressions for sizes and addresses: sums of products of atoms.

A constant is a plain `int`, so static shapes cost nothing. Everything else is interned in a normal
form, so `==` proves that two indices are equal; `!=` proves nothing. Division and ranges are in
`arithmetic`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from .interned import Interned

Monomial: TypeAlias = tuple["Atom", ...]

_SERIALS = itertools.count()


class Symbolic(metaclass=Interned):
    """An index that is not a constant."""

    leaves: tuple[Symbol | Var | Lookup, ...]
    atoms: tuple[Atom, ...]  # Its leaves and the divisions and minima around them, inner ones first.
    varies: bool  # Whether it can differ between the iterations of a loop.
    is_wrapped: bool  # Whether there is a `Within` in it.
    serial: int  # Counts up as indices are built.

    def __post_init__(self) -> None:
        parts = [part for part in self.parts() if isinstance(part, Symbolic)]
        own = (self,) if isinstance(self, Symbol | Var | Lookup) else ()
        leaves = dict.fromkeys((*own, *(leaf for part in parts for leaf in part.leaves)))
        inner = (atom for part in parts for atom in part.atoms)
        self.__dict__.update(
            leaves=tuple(leaves),
            atoms=tuple(dict.fromkeys((*inner, self) if isinstance(self, Atom) else inner)),
            varies=any(not isinstance(leaf, Symbol) for leaf in leaves),
            is_wrapped=isinstance(self, Within) or any(part.is_wrapped for part in parts),
            serial=next(_SERIALS),
        )

    def parts(self) -> Iterable[Index]:
        return ()

    def __add__(self, other: Index) -> Index:
        return total((self, other))

    def __sub__(self, other: Index) -> Index:
        return total((self, -other))

    def __rsub__(self, other: Index) -> Index:
        return total((other, -self))

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, other: Index) -> Index:
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for left, a in terms_of(self).items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=_atom_order)) if left and right else left + right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__


Index: TypeAlias = int | Symbolic


class Atom(Symbolic):
    """A factor that the polynomial arithmetic does not look into."""


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Atom):
    """An integer that is fixed for one call. `hint` is a typical value, for heuristics and never for proofs."""

    name: str
    lower: int | None
    hint: int

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Var(Atom):
    """A loop variable, which runs over [0, extent)."""

    name: str
    extent: Index

    def __repr__(self) -> str:
        return self.name


class Component(Var):
    """A short loop of a store that is written out, so that one iteration of its kernel runs all of it."""


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Atom):
    """A position computed from data by the int64 expression `source`.

    It lies in [0, extent). A `Check` reports data for which it would not, and emitters keep the
    access in bounds all the same.
    """

    source: Any
    extent: Index

    def __repr__(self) -> str:
        return f"lookup({self.extent})"


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Atom):
    left: Index
    right: Index

    def parts(self) -> Iterable[Index]:
        return self.left, self.right

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({self.left}, {self.right})"


class FloorDiv(Binary):
    """`left // right` as in Python, for a positive `right`."""


class Mod(Binary):
    """`left % right` as in Python, for a positive `right`."""


class Min(Binary):
    """The smaller operand."""


class Within(Binary):
    """An index with a known range: `left`, in a load whose mask is true only where it lies in [0, right).

    It carries that range through inlining, and is gone before kernels are formed.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Symbolic):
    items: tuple[tuple[Monomial, int], ...]

    def parts(self) -> Iterable[Index]:
        return (atom for monomial, _ in self.items for atom in monomial)

    def __repr__(self) -> str:
        products = ("*".join(map(str, m if c == 1 and m else (c, *m))) for m, c in self.items)
        return " + ".join(products).replace("+ -", "- ")


def terms_of(index: Index) -> dict[Monomial, int]:
    if isinstance(index, Sum):
        return dict(index.items)
    if isinstance(index, Atom):
        return {(index,): 1}
    assert isinstance(index, int)
    return {(): index} if index else {}


def from_terms(terms: Mapping[Monomial, int]) -> Index:
    items = [item for item in terms.items() if item[1]]
    if not items:
        return 0
    if len(items) > 1:
        return Sum(tuple(sorted(items, key=lambda item: monomial_order(item[0]))))
    ((monomial, coefficient),) = items
    if not monomial:
        return coefficient
    return monomial[0] if coefficient == 1 and len(monomial) == 1 else Sum(tuple(items))


def total(indices: Iterable[Index]) -> Index:
    terms: dict[Monomial, int] = {}
    for index in indices:
        for monomial, coefficient in terms_of(index).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def leaves_of(index: Index) -> tuple[Symbol | Var | Lookup, ...]:
    return () if isinstance(index, int) else index.leaves


def variables(index: Index) -> list[Var]:
    return [leaf for leaf in leaves_of(index) if isinstance(leaf, Var)]


def atoms_of(index: Index) -> tuple[Atom, ...]:
    return () if isinstance(index, int) else index.atoms


def varies(index: Index) -> bool:
    return not isinstance(index, int) and index.varies


def is_wrapped(index: Index) -> bool:
    return not isinstance(index, int) and index.is_wrapped


def by_varying_part(index: Index) -> dict[Monomial, Index]:
    """Group the terms by their loop-dependent factors: `s*i - i + 3` is `{(i,): s - 1, (): 3}`."""
    groups: dict[Monomial, dict[Monomial, int]] = {}
    for monomial, coefficient in terms_of(index).items():
        varying = tuple(atom for atom in monomial if atom.varies)
        groups.setdefault(varying, {})[tuple(atom for atom in monomial if not atom.varies)] = coefficient
    return {varying: from_terms(terms) for varying, terms in groups.items()}


def stride_along(index: Index, var: Var) -> Index | None:
    """How far `index` moves for one step of `var`; None if that is not the same for all steps.

    The sources of lookups are not looked into.
    """
    groups = by_varying_part(index)
    stride = groups.pop((var,), 0)
    return None if any(var in atom.leaves for monomial in groups for atom in monomial) else stride


def hint(index: Index, least: int = 0) -> int:
    """A typical value, with every loop at its last iteration. With `least`, no symbol is smaller than that."""
    match index:
        case int():
            return index
        case Symbol():
            return max(index.hint, least) if least else index.hint
        case Var() | Lookup():
            return hint(index.extent, least) - 1
        case FloorDiv(left, right):
            return hint(left, least) // max(hint(right, least), 1)
        case Mod(left, right):
            return hint(left, least) % max(hint(right, least), 1)
        case Min(left, right) | Within(left, right):
            return min(hint(left, least), hint(right, least))
    return sum(c * math.prod(hint(atom, least) for atom in monomial) for monomial, c in terms_of(index).items())


def estimator(work: Index) -> Callable[[Index], int]:
    """`hint` for the sizes of a loop nest with `work` iterations.

    A tiny first call says nothing about later ones, and is quick whatever is chosen. So its symbols count as large.
    """
    degree = max(map(len, terms_of(work)), default=0)
    return functools.partial(hint, least=1 << 20 // degree) if degree and hint(work) < 1 << 14 else hint


def monomial_order(monomial: Monomial) -> tuple[int, list[tuple[str, int]]]:
    """Graded order, highest degree first."""
    return -len(monomial), [_atom_order(atom) for atom in monomial]


def _atom_order(atom: Atom) -> tuple[str, int]:
    # Not by address, so that generated source, and with it the cache key, is the same in every process.
    return repr(atom), atom.serial
