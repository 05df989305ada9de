"""The checker's arithmetic against enumeration: it proves nothing false, and enough that is true."""

import itertools
import random

import pytest
import torch

from mutsafe_backend.checker.regions import disjoint, ends_within, injective, lies_among, region_of
from mutsafe_backend.ir.arithmetic import floordiv, minimum, mod
from mutsafe_backend.ir.expr import Position, Scalar
from mutsafe_backend.ir.index import Lookup, Symbol, Var, leaves_of, total
from mutsafe_backend.ir.layout import Layout
from mutsafe_backend.ir.values import Host

from .evaluation import addresses, evaluate, points

# The hints are larger than most sizes tried, so a proof that leaned on one would be caught.
S, T, U = Symbol("s", 2, 64), Symbol("t", 1, 32), Symbol("u", 0, 16)
SIZES = [dict(zip((S, T, U), sizes)) for sizes in [(2, 1, 0), (2, 3, 1), (3, 1, 2), (4, 2, 5), (5, 4, 1)]]
STATIC = {"extents": (1, 2, 3, 4), "strides": (1, 2, 3, 4, 6, 8, 12, 24), "offsets": range(-3, 14)}
SYMBOLIC = {
    "extents": (2, 3, S, T, U, S - 1),
    "strides": (1, 2, S, T, S + T, S * 2, S * T, S + 1, S - T),
    "offsets": (0, 1, 2, -1, S, T, U, S - 1, S * T, S * T - 1, S * 2 + 1),
}
KINDS = pytest.mark.parametrize("kind", [STATIC, SYMBOLIC], ids=["static", "symbolic"])


def loop(extent, name="i"):
    return Var(name, extent)


def random_address(rng, extents, strides, offsets):
    loops = [Var(name, rng.choice(extents)) for name in "ijk"[: rng.randint(0, 3)]]
    terms = [rng.choice(offsets)]
    for var in loops:
        divisor = rng.choice([2, 3, *(extent for extent in extents if extent is S)])
        unusual = [floordiv(var, divisor), mod(var + 1, divisor), minimum(var, 1), -var, var * loops[0]]
        unusual.append(Lookup(Position(var), divisor))
        terms.append(rng.choice(strides) * (rng.choice(unusual) if rng.random() < 0.3 else var))
    return total(terms), loops


def bytes_of(address, width, sizes):
    free = [leaf for leaf in leaves_of(address) if not isinstance(leaf, Symbol)]
    starts = {evaluate(address, sizes | point) * width for point in points(free, sizes)}
    return {start + byte for start in starts for byte in range(width)}


def random_access(rng, kind):
    return random_address(rng, **kind)[0], rng.choice([4, 4, 4, 1, 2, 8])


@KINDS
def test_disjoint_regions_share_no_byte(kind):
    rng, proven = random.Random(0), 0
    for _ in range(800):
        a, b = random_access(rng, kind), random_access(rng, kind)
        if disjoint(region_of(*a), region_of(*b)):
            proven += 1
            assert not any(bytes_of(*a, sizes) & bytes_of(*b, sizes) for sizes in SIZES), (a, b)
    assert proven > 50


@KINDS
def test_union_includes_both_regions(kind):
    rng, proven = random.Random(1), 0
    for _ in range(400):
        address, width = a = random_access(rng, kind)
        # Neighbours of one shape are what unions are made of, and where a loose proof would show.
        neighbours = ((address + rng.choice(kind["offsets"]), width) for _ in range(2))
        b, other = (neighbour if rng.random() < 0.7 else random_access(rng, kind) for neighbour in neighbours)
        if disjoint(region_of(*a) | region_of(*b), region_of(*other)):
            proven += 1
            for sizes in SIZES:
                assert not (bytes_of(*a, sizes) | bytes_of(*b, sizes)) & bytes_of(*other, sizes), (a, b, other)
    assert proven > 15


def test_blocks_of_one_tensor_are_told_apart_exactly():
    rng = random.Random(2)
    for _ in range(1500):
        a, b = (random_block(rng, sizes=(3, 4, 5), strides=(24, 6, 1)) for _ in range(2))
        assert disjoint(region_of(a, 4), region_of(b, 4)) == bytes_of(a, 4, {}).isdisjoint(bytes_of(b, 4, {})), (a, b)


def random_block(rng, sizes, strides):
    ends = [sorted(rng.sample(range(size + 1), 2)) for size in sizes]
    return total((loop(stop - start, f"i{n}") + start) * strides[n] for n, (start, stop) in enumerate(ends))


ROW = loop(U, "row")
POSITION = Lookup(Scalar(Host("position"), torch.int64), T)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        pytest.param(loop(S), loop(S) + S, id="x[0], x[1]"),
        pytest.param(loop(S * T - S), loop(S) + S * T - S, id="x[:-1], x[-1]"),
        pytest.param(ROW * S, ROW * S + 1, id="x[:, 0], x[:, 1]"),
        pytest.param(ROW * S, ROW * S + S - 1, id="x[:, 0], x[:, -1]"),
        pytest.param(ROW * S + S * T, ROW * S + 1, id="x[t:, 0], x[:, 1]"),
        pytest.param(loop(floordiv(S + 1, 2)) * 2, loop(floordiv(S, 2)) * 2 + 1, id="x[::2], x[1::2]"),
        pytest.param(loop(S) * 4, loop(S) * 2 + 1, id="x[::4], x[1::2]"),
        pytest.param(ROW * (S + T) + loop(T), ROW * (S + T) + T + loop(S), id="x[:, :t], x[:, t:]"),
        pytest.param(ROW * S * T + loop(T), ROW * S * T + T + loop(T), id="x[:, 0, :], x[:, 1, :]"),
        pytest.param(ROW * (S + 1), ROW * (S + 1) + 1, id="x.diagonal(), x.diagonal(1)"),
        pytest.param((U - 1 - ROW) * S, ROW * S + 1, id="x.flip(0)[:, 0], x[:, 1]"),
        pytest.param(POSITION * S, ROW * S + 1, id="x[position, 0], x[:, 1]"),
        pytest.param(POSITION, loop(T) + T, id="x[0, position], x[1]"),
        pytest.param(floordiv(ROW, 2) * 8 + mod(ROW, 2), ROW * 8 + 2, id="x[:, :2].flatten(), x[:, 2]"),
        pytest.param(ROW * (S - T) * 2, ROW * 2 + 1, id="a stride of unknown sign"),
    ],
)
def test_symbolic_regions_are_told_apart(a, b):
    assert disjoint(region_of(a, 4), region_of(b, 4))
    assert disjoint(region_of(b, 4), region_of(a, 4))


def test_elements_of_different_widths_are_compared_in_bytes():
    assert not disjoint(region_of(1, 8), region_of(3, 4))
    assert disjoint(region_of(1, 8), region_of(1, 4))
    assert disjoint(region_of(ROW * 2, 4), region_of(ROW * 8 + 4 + loop(4), 1))


@KINDS
def test_injective_addresses_never_repeat(kind):
    rng, proven = random.Random(3), 0
    for _ in range(1500):
        address, loops = random_address(rng, **kind)
        if len(loops) > 1 and injective(address, tuple(loops)):
            proven += 1
            lookups = [leaf for leaf in leaves_of(address) if isinstance(leaf, Lookup)]
            for sizes in SIZES:
                owners = {}
                for point, found in itertools.product(points(loops, sizes), points(lookups, sizes)):
                    assert owners.setdefault(evaluate(address, sizes | point | found), point) == point, address
    assert proven > 20


def test_nested_strides_are_injective_in_any_order_and_direction():
    i, j, k = loop(U, "i"), loop(S, "j"), loop(T, "k")
    for loops in itertools.permutations((i, j, k)):
        for a, b, c in itertools.product((1, -1), repeat=3):
            assert injective(a * i * (S * T * 2 + 3) + b * j * T * 2 + c * k * 2 + 7, loops)


def test_lookups_are_injective_only_beside_the_loops_that_they_depend_on():
    found = Lookup(Position(ROW), S)
    assert injective(ROW * S + found, (ROW,))
    assert injective(POSITION * T + ROW, (ROW,))
    assert not injective(found, (ROW,))
    assert not injective(ROW + found, (ROW,))


def random_layout(rng, extents, strides, offsets):
    sizes = [rng.choice(extents) for _ in range(rng.randint(0, 3))]
    if rng.random() < 0.5:
        return Layout(tuple(sizes), tuple(rng.choice([0, *strides[:-1]]) for _ in sizes), rng.choice([0, 0, 1]))
    step = rng.choice([1, 1, 2])
    dims = [(size, stride * step) for size, stride in zip(sizes, Layout.contiguous(sizes).strides)]
    rng.shuffle(dims)
    return Layout(tuple(size for size, _ in dims), tuple(stride for _, stride in dims))


@KINDS
def test_a_layout_that_fits_has_no_element_outside(kind):
    rng, proven = random.Random(4), 0
    for _ in range(3000):
        inner, outer = random_layout(rng, **kind), random_layout(rng, **kind)
        among, within = lies_among(inner, outer), ends_within(inner, outer)
        proven += among
        for sizes in SIZES:
            needed, present = set(addresses(inner, sizes)), set(addresses(outer, sizes))
            assert not among or needed <= present, (inner, outer)
            assert not within or max(needed, default=-1) <= max(present, default=-1), (inner, outer)
    assert proven > 100


def test_the_same_elements_fit_in_any_shape():
    assert lies_among(Layout((S, T), (1, S)), Layout.contiguous([S, T]))
    assert lies_among(Layout((S * T,), (2,)), Layout((T, S), (2, T * 2)))
    assert not lies_among(Layout.contiguous([S]), Layout((S,), (2,)))
