"""Every way in which a kernel's loops are laid over programs."""

import math

import pytest
import torch
from torch.testing import assert_close

from mutsafe_backend.ir.arithmetic import floordiv, minimum, mod
from mutsafe_backend.ir.expr import Reduce, apply, below, const, position, where
from mutsafe_backend.ir.index import Lookup, Symbol

from .kernels import loops

N, M = Symbol("n", 0, 100), Symbol("m", 0, 100)
EAGER = {"add": torch.sum, "mul": torch.prod, "minimum": torch.amin, "maximum": torch.amax}


def guarded(*shape, dtype=torch.float32):
    """A tensor, and a check that nothing around it was written."""
    memory = torch.full((math.prod(shape) + 64,), 77, dtype=dtype)
    return memory[32:-32].view(shape), lambda: bool((memory[:32] == 77).all() and (memory[-32:] == 77).all())


@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 3, 64), (1, 70, 33)], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)], ids=str)
def test_pointwise_with_a_broadcast_and_a_permuted_operand(bench, shape, order):
    x = torch.randn([shape[dim] for dim in order]).permute(order)
    bias, (out, intact) = torch.randn(shape[1]), guarded(*shape)
    over = loops(*shape)
    bench.run(over, (), bench.define(out, over, bench.load(x, *over) + bench.load(bias, over[1])))
    assert torch.equal(out, x + bias[:, None]) and intact()


def test_index_arithmetic_floors_as_python_does(bench):
    (i,) = over = loops(40)
    indices = [floordiv(i - 16, 8), mod(i - 16, 8), floordiv(7 - 3 * i, N), mod(7 - 3 * i, N), minimum(i, N)]
    results = [torch.empty(40, dtype=torch.int64) for _ in indices]
    bench.run(over, (), *(bench.define(r, over, position(index)) for r, index in zip(results, indices)), given={N: 5})
    at = torch.arange(40)
    assert_close(results, [(at - 16) // 8, (at - 16) % 8, (7 - 3 * at) // 5, (7 - 3 * at) % 5, at.clamp(max=5)])


def test_indices_beyond_32_bits(bench):
    i, j = over = loops(3, 5)
    for stride, given in ((2**30, {}), (N, {N: 2**30}), (N, {N: 3})):
        out = torch.empty(3, 5, dtype=torch.int64)
        bench.run(over, (), bench.define(out, over, position(i * stride + j)), given=given)
        assert torch.equal(out, torch.arange(3)[:, None] * given.get(N, 2**30) + torch.arange(5))


def test_masked_loads_and_reinterpreted_memory(bench):
    x, fill, out = torch.randn(6), torch.randn(()), torch.empty(20, dtype=torch.int32)
    (i,) = over = loops(20)
    inside = below(i, 6)
    bits = bench.load(x, i, mask=inside, dtype=torch.int32)
    padding = bench.load(fill, mask=~inside, dtype=torch.int32)
    bench.run(over, (), bench.define(out.view(torch.float32), over, where(inside, bits, padding)))
    assert torch.equal(out.view(torch.float32), torch.cat([x, fill.expand(14)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_a_scalar_condition_meets_a_block_of_them(bench, dtype):
    x, scalar = torch.arange(-3, 4).to(dtype), torch.tensor(2, dtype=dtype)
    either, neither = (torch.empty(7, dtype=torch.bool) for _ in range(2))
    over = loops(7)
    positive, large = bench.load(x, *over) > 0, bench.load(scalar) > 5
    bench.run(over, (), bench.define(either, over, positive | large), bench.define(neither, over, ~positive & ~large))
    assert_close((either, neither), (x > 0, x <= 0))


def test_all_loads_come_before_the_stores(bench):
    a, b = torch.randn(5, 9), torch.randn(5, 9)
    expected = b.clone(), a.clone()
    over = loops(5, 9)
    bench.run(over, (), bench.define(a, over, bench.load(b, *over)), bench.define(b, over, bench.load(a, *over)))
    assert_close((a, b), expected)


@pytest.mark.parametrize("shape", [(5, 3), (7, 100), (2, 40000)], ids=str)
@pytest.mark.parametrize("downward", [False, True])
def test_softmax_in_place(bench, shape, downward):
    x = torch.randn(shape[::-1]).t() if downward else torch.randn(shape)
    expected, peaks = (x.softmax(1), x.amax(1)), torch.empty(shape[0])
    i, j = loops(*shape)
    element = bench.load(x, i, j)
    peak = Reduce("maximum", (j,), element)
    weight = apply("exp", element - peak)
    softmax = weight / Reduce("add", (j,), weight)
    bench.run((i,), (j,), bench.define(peaks, (i,), peak), bench.define(x, (i, j), softmax))
    assert_close((x, peaks), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_long_softmax_with_infinities(bench, dtype):
    x, out = 30 * torch.randn(6, 33000, dtype=dtype), torch.empty(6, dtype=dtype)
    x[0, :-3], x[1], x[2, 5000], x[3, 7], x[4] = -math.inf, -math.inf, math.inf, math.nan, x[4].sort().values / 30
    i, j = loops(*x.shape)
    element = bench.load(x, i, j)
    total = Reduce("add", (j,), apply("exp", element - Reduce("maximum", (j,), element)))
    bench.run((i,), (j,), bench.define(out, (i,), total))
    expected = (x - x.amax(1, keepdim=True)).exp().sum(1)
    assert_close(out, expected, rtol=16 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_every_combiner_over_several_loops(bench, dtype):
    x = torch.randint(-2, 3, (3, 2, 5, 4)).to(dtype)[..., :3]
    if dtype.is_floating_point:
        x[0, 0, 1, 1], x[1, 0, 2, 0], x[2, 1] = math.nan, math.inf, -0.0
    over = loops(*x.shape)
    results = {combiner: torch.empty(3, 2, dtype=dtype) for combiner in EAGER}
    stores = [bench.define(out, over[:2], Reduce(c, over[2:], bench.load(x, *over))) for c, out in results.items()]
    bench.run(over[:2], over[2:], *stores)
    assert_close(results, {c: eager(x.flatten(2), 2) for c, eager in EAGER.items()}, equal_nan=True)
    assert not results["add"][2, 1].signbit()


def test_a_long_sum_does_not_drift(bench):
    count, out = 300 * (1024 if bench.is_stressed else 8192), torch.empty(())
    (j,) = columns = loops(count)
    term = bench.load(torch.tensor([0.1, 0.1]), mod(j, 2))
    bench.run((), columns, bench.define(out, (), Reduce("add", columns, term)))
    assert_close(out, torch.tensor(0.1) * count, rtol=3e-7, atol=0)
    bench.run((), columns, bench.define(out, (), Reduce("add", columns, where(below(j, 1), math.inf, term))))
    assert out.item() == math.inf


@pytest.mark.parametrize("rows, columns", [(0, 4), (4, 0), (3, 1), (6, 33), (1, 30000)])
def test_sizes_given_at_run_time(bench, rows, columns):
    x, (sums, intact), doubled = torch.rand(rows, columns), guarded(rows), torch.empty(rows, columns)
    i, j = loops(N, M)
    element = bench.load(x, address=i * M + j)
    total = bench.define(sums, (i,), Reduce("add", (j,), element + 1))
    bench.run(
        (i,), (j,), total, bench.define(doubled, (i, j), element * 2, address=i * M + j), given={N: rows, M: columns}
    )
    assert_close((sums, doubled), ((x + 1).sum(1), x * 2))
    assert intact()


def runs_of(x, run, combiner):
    return torch.stack([EAGER[combiner](part, 0) for part in x.split(run)])


@pytest.mark.parametrize("combiner", ["add", "maximum"])
@pytest.mark.parametrize("shape, run", [((23, 70), 5), ((32, 8), 16), ((700,), 300)], ids=str)
def test_partials(bench, combiner, shape, run):
    x = torch.rand(shape) - 2
    out, intact = guarded(math.ceil(shape[0] / run), *shape[1:])
    over = loops(*shape)
    bench.run(over[:1], over[1:], bench.partial(out, over[:1], over[1:], bench.load(x, *over), combiner, run))
    assert_close(out, runs_of(x, run, combiner))
    assert intact()


@pytest.mark.parametrize("shape", [(11, 3), (11, 50), (5, 20000)], ids=str)
def test_partials_beside_reductions_as_in_a_norm(bench, shape):
    x, weight = torch.randn(shape), torch.randn(shape[1])
    centred, runs = x * weight - (x * weight).amax(1, keepdim=True), math.ceil(shape[0] / 4)
    expected = centred, runs_of(centred, 4, "add"), runs_of((x * weight).amax(1), 4, "minimum")
    by_column, by_run = torch.empty(runs, shape[1]), torch.empty(runs)
    i, j = loops(*shape)
    scaled = bench.load(x, i, j) * bench.load(weight, j)
    peak = Reduce("maximum", (j,), scaled)
    partials = (
        bench.partial(by_column, (i,), (j,), scaled - peak, "add", 4),
        bench.partial(by_run, (i,), (), peak, "minimum", 4),
    )
    bench.run((i,), (j,), bench.define(x, (i, j), scaled - peak), *partials)
    assert_close((x, by_column, by_run), expected)


def test_gather(bench):
    table, index, out = torch.randn(9, 64), torch.tensor([8, 0, 3, 3, 1]), torch.empty(5, 64)
    i, j = over = loops(5, 64)
    row = bench.load(index, i)
    gather = bench.define(out, over, bench.load(table, Lookup(row, 9), j))
    assert bench.run(over, (), bench.check((i,), (row >= 0) & (row < 9)), gather) == 0
    assert torch.equal(out, table[index])


def test_bad_indices_touch_nothing(bench):
    out, intact = guarded(9)
    index = torch.tensor([-1, 9, 2**32 + 1, -(2**50), 4])
    (i,) = over = loops(5)
    at = Lookup(bench.load(index, i), 9)
    bench.run(over, (), bench.update(out, over, at, bench.load(torch.arange(9.0), at)))
    assert out.tolist() == [77] * 4 + [4] + [77] * 4 and intact()


@pytest.mark.parametrize(
    "combiner, dtype",
    [
        ("add", torch.float32),
        ("add", torch.float64),
        ("add", torch.int32),
        ("minimum", torch.int32),
        ("maximum", torch.int64),
    ],
    ids=str,
)
def test_repeated_addresses_accumulate(bench, combiner, dtype):
    index, source = torch.randint(0, 4, (50,)), torch.randint(-99, 99, (50,)).to(dtype)
    out, count = torch.ones(4, dtype=dtype), torch.zeros(1, dtype=dtype)
    kept = source > -50
    reduce = {"add": "sum", "minimum": "amin", "maximum": "amax"}[combiner]
    expected = out.scatter_reduce(0, index[kept], source[kept], reduce)
    (i,) = over = loops(50)
    term = bench.load(source, i)
    scatter = bench.update(out, over, Lookup(bench.load(index, i), 4), term, mask=term > -50, combiner=combiner)
    bench.run(over, (), scatter, bench.update(count, over, 0, const(1, dtype), combiner="add"))
    assert torch.equal(out, expected) and count.item() == 50
