"""Indices as plain integers."""

import itertools
import operator

from mutsafe_backend.ir.index import FloorDiv, Min, Mod, terms_of

_MEANING = {FloorDiv: operator.floordiv, Mod: operator.mod, Min: min}


def evaluate(index, at):
    """`at` gives each symbol, loop variable and lookup."""
    if isinstance(index, int):
        return index
    result = 0
    for monomial, term in terms_of(index).items():
        for atom in monomial:
            meaning = _MEANING.get(type(atom))
            term *= meaning(evaluate(atom.left, at), evaluate(atom.right, at)) if meaning else at[atom]
        result += term
    return result


def points(loops, at):
    """Every iteration of `loops`, in order."""
    ranges = (range(evaluate(var.extent, at)) for var in loops)
    return [dict(zip(loops, point)) for point in itertools.product(*ranges)]


def addresses(layout, at):
    found = [evaluate(layout.offset, at)]
    for size, stride in zip(layout.sizes, layout.strides):
        step = evaluate(stride, at)
        found = [start + n * step for start in found for n in range(evaluate(size, at))]
    return found
