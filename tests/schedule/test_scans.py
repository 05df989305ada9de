"""Scans give eager's results, in one kernel with their producers and consumers."""

import math

import pytest
import torch

from mutsafe_backend.diagnostics.record import recording
from tests.support import assert_same
from tests.support.plans import copies, kernels, library_calls

SCANS = {
    "cumsum": torch.cumsum,
    "cumprod": torch.cumprod,
    "cummax": lambda x, dim: x.cummax(dim).values,
    "logcumsumexp": torch.logcumsumexp,
}


@pytest.fixture
def run(compile, target):
    """Compares a program with eager, and returns what was compiled."""
    if target == "aten":
        pytest.skip("needs generated kernels")

    def run(program, *args, **settings):
        expected, actual = ([each.clone() for each in args] for _ in range(2))
        with recording() as compilations:
            assert_same([program(*expected), expected], [compile(program, **settings)(*actual), actual])
        return compilations

    return run


def every_scan(x, dim):
    return x.cumsum(dim), x.cumprod(dim), *x.cummax(dim), *x.cummin(dim)


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize(("sizes", "dim"), [((5, 2500), 1), ((37, 300), 0)], ids=["along", "across"])
def test_a_scan_fuses_forward_and_backward(name, sizes, dim, compile, run):
    if name == "cumprod" and torch.__version__ < "2.14":
        pytest.skip("older torch traces the gradient as a product for each element")

    def train(compile):
        torch.manual_seed(0)
        x, w = (torch.randn(sizes, dtype=torch.float64, requires_grad=True) for _ in range(2))
        result = compile(lambda x, w: SCANS[name](1 + x.tanh() / 16, dim) * w + 1)(x, w)
        return result, torch.autograd.grad(result, (x, w), torch.randn_like(result))

    with recording() as compilations:
        assert_same(train(lambda f: f), train(compile))
    assert not library_calls(compilations)
    assert len(kernels(compilations, "forward")) == 1
    # The gradient of cummax is a scatter, which is a kernel of its own beside those for its zeros and its check.
    assert len(kernels(compilations, "backward")) <= {"cumsum": 1, "cumprod": 2, "cummax": 5, "logcumsumexp": 1}[name]


@pytest.mark.parametrize("dim", [0, 1])
def test_ties_zeros_infinities_and_nans(dim, run):
    numbers = torch.tensor([0.0, -0.0, -0.0, 1.0, 1.0, -2.0, math.inf, -math.inf, math.nan])
    x = torch.cartesian_prod(numbers, numbers, numbers).repeat(1, 4)
    x = x if dim else x.t().contiguous()

    def program(x):
        results = *every_scan(x, dim), x.logcumsumexp(dim)
        return results, [1 / each for each in results[1:3]]  # A zero's sign shows in its reciprocal.

    assert not library_calls(run(program, x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16], ids=str)
def test_other_types(dtype, run):
    x = torch.randint(-2, 3, (4, 20)).to(dtype)
    compilations = run(lambda x: (every_scan(x, 1), x.cumsum(1, dtype=torch.int8), x.cumsum(1, dtype=torch.float16)), x)
    assert not library_calls(compilations)


def test_a_product_comes_back_from_beyond_float32(run, device):
    if device != "cpu":
        pytest.skip("CUDA's cumprod carries float32")
    run(lambda x: x.cumprod(0), torch.tensor([1e30, 1e30, 1e-30, 1e-30, 0.0, 1e30, 1e30, 1e30]))


def test_a_long_sum_does_not_drift(run):
    run(lambda x: x.cumsum(0), torch.full((30_000,), 0.1))


def test_lone_elements(run):
    run(lambda x, y: (every_scan(x, 0), every_scan(y, 1), y.logcumsumexp(-1)), torch.tensor(2.0), torch.randn(3, 1))


def nucleus(x):
    p = x.softmax(-1)
    kept = torch.where(p.cumsum(-1) - p < 0.9, p, 0)
    return kept / kept.sum(-1, keepdim=True)


def drawdown(x):
    wealth = (1 + x / 100).cumprod(-1)
    return (wealth / wealth.cummax(-1).values).amin(-1)


def returns_to_go(x):
    return x.flip(-1).cumsum(-1).flip(-1) - x


def with_a_column_sum(x):
    return (total := x.cumsum(-1)).tanh(), total.abs().amax(0)


@pytest.mark.parametrize("program", [nucleus, drawdown, returns_to_go])
def test_scans_and_reductions_of_a_row_are_one_kernel(program, run):
    assert len(kernels(run(program, torch.randn(6, 1100, dtype=torch.float64)))) == 1


@pytest.mark.parametrize(
    "program",
    [
        with_a_column_sum,
        lambda x: x.cumsum(0).cumsum(1),
        lambda x: x.cumsum(1) + x.flip(1).cumsum(1).flip(1),
        lambda x: x.cumsum(1).view(-1, 4, 6) * x[0, :6],
        lambda x: (x.view(-1, 4, 6) * x[0, :6]).flatten(1).cumsum(1),
        lambda x: x.cumsum(1)[:, 1:] - x[:, :-1],
        lambda x: x[:1].expand(7, 24).cumsum(0) + x[:7, :1].expand(7, 24).cumsum(1),
        lambda x: x.gather(1, (x > 0).cumsum(1) % 24),
        lambda x: (x.flip(1).cumsum(1), x.flip(1).cumsum(1).flip(1) * 2),
    ],
)
def test_scans_beside_other_loop_shapes(program, run):
    assert not library_calls(run(program, torch.randn(300, 24, dtype=torch.float64)))


def test_a_scan_in_place_copies_nothing(run):
    def program(x, y):
        x.mul_(2).cumsum_(1)
        y.copy_(y.flip(1).cumsum(1).flip(1))

    compilations = run(program, torch.randn(9, 1500, dtype=torch.float64), torch.randn(4, 7))
    assert len(kernels(compilations)) == 2 and not copies(compilations)


def test_one_dynamic_compilation_serves_every_length(compile):
    compiled = compile(lambda x: (drawdown(x), returns_to_go(x)), dynamic=True)
    with recording() as compilations:
        for sizes in ((7, 30), (3, 2), (2, 20_000)):
            x = torch.randn(sizes, dtype=torch.float64)
            assert_same((drawdown(x), returns_to_go(x)), compiled(x))
    assert len(compilations) == 1
