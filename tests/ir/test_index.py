"""The index algebra against plain integer arithmetic."""

import itertools
import operator
import random

import pytest

from mutsafe_backend.ir import arithmetic
from mutsafe_backend.ir.index import FloorDiv, Min, Mod, Symbol, Var, terms_of
from mutsafe_backend.ir.layout import Layout, axes

S, T, U = Symbol("s", 2, 5), Symbol("t", 1, 3), Symbol("u", None, 4)
LOOPS = (Var("i", 4), Var("j", S), Var("k", T * 2))
DIVISORS = (2, 3, 4, 8, S, T, S * 2, S * T, S - 1, T + 1, T * 2)
MEANING = {FloorDiv: operator.floordiv, Mod: operator.mod, Min: min}


def value(index, at):
    result = 0
    for monomial, term in terms_of(index).items():
        for atom in monomial:
            term *= at[atom] if atom in at else MEANING[type(atom)](value(atom.left, at), value(atom.right, at))
        result += term
    return result


def points():
    for sizes in ({S: 2, T: 1, U: -3}, {S: 3, T: 2, U: 0}, {S: 5, T: 1, U: 7}):
        for point in itertools.product(*(range(value(var.extent, sizes)) for var in LOOPS)):
            yield sizes | dict(zip(LOOPS, point))


POINTS = list(points())


def random_index(rng, depth):
    """An index, and a function that computes it with no simplification."""
    if depth == 0:
        leaf = rng.choice([*LOOPS, *LOOPS, S, T, U, rng.randint(-9, 9)])
        return leaf, lambda at: value(leaf, at)
    (a, f), (b, g) = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth))
    d = rng.choice(DIVISORS)
    return rng.choice(
        [
            lambda: (a + b, lambda at: f(at) + g(at)),
            lambda: (a - b, lambda at: f(at) - g(at)),
            lambda: (a * d + b, lambda at: f(at) * value(d, at) + g(at)),
            lambda: (arithmetic.floordiv(a, d), lambda at: f(at) // value(d, at)),
            lambda: (arithmetic.mod(a, d), lambda at: f(at) % value(d, at)),
            lambda: (arithmetic.minimum(a, b), lambda at: min(f(at), g(at))),
        ]
    )()


@pytest.mark.parametrize("seed", range(4))
def test_simplification_ranges_and_proofs_hold_at_every_point(seed):
    rng, proofs = random.Random(seed), 0
    for _ in range(150):
        index, plain = random_index(rng, 3)
        values = [plain(at) for at in POINTS]
        assert [value(index, at) for at in POINTS] == values, index
        if found := arithmetic.bounds(index):
            assert all(value(found[0], at) <= v <= value(found[1], at) for at, v in zip(POINTS, values)), index
        if arithmetic.nonnegative(index):
            proofs += 1
            assert min(values) >= 0, index
    assert proofs > 30


def test_substitution_commutes_with_evaluation():
    rng = random.Random(0)
    i, j, k = LOOPS
    mapping = {i: arithmetic.mod(j * 3 + k, 4), j: S - 1 - j}
    for _ in range(200):
        index, plain = random_index(rng, 3)
        substituted = arithmetic.substitute(index, mapping)
        for at in POINTS[::5]:
            assert value(substituted, at) == plain(at | {var: value(new, at) for var, new in mapping.items()}), index


@pytest.mark.parametrize("sizes", [(2, 3, 4), (S, T + 1, S), (S - 1, 7, S * T)])
def test_reshaping_contiguous_data_leaves_no_division(sizes):
    layout = Layout.contiguous(sizes)
    flat, at = Var("x", layout.numel), axes(sizes)
    assert layout.coordinates(layout.address(at)) == at
    assert arithmetic.substitute(layout.address(at), dict(zip(at, layout.coordinates(flat)))) == flat


def test_slices_and_flips_of_symbolic_sizes_invert_exactly():
    layout, i, j = Layout.contiguous((T + 1, S)), Var("i", T + 1), Var("j", S - 1)
    for at in ((i, j + 1), (i, S - 1), (T - i, S - 2 - j)):
        assert layout.coordinates(layout.address(at)) == at


def test_nothing_is_proven_from_a_hint():
    assert not arithmetic.less(T, S)
    assert not arithmetic.nonnegative(U)
