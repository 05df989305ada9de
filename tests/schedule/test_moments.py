"""Means and variances are as accurate as eager's, however their rows are cut up, in C and in Triton."""

import math

import pytest
import torch
import torch.nn.functional as F

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.expr import Reduce
from tests.support import assert_same
from tests.support.plans import kernels, library_calls


@pytest.fixture(params=["c", "triton"])
def target(request):
    if request.param == "triton":
        pytest.importorskip("triton", reason="needs Triton, which is not installed")
    return request.param


@pytest.fixture
def device():
    """The magnitudes that eager can take are the CPU's."""
    return "cpu"


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:], eps=1e-12)


def group_norm(x):
    return F.group_norm(x, 2, eps=1e-12)


def instance_norm(x):
    return F.instance_norm(x, eps=1e-12)


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True, eps=1e-12)


def error(actual, exact):
    return ((actual.double() - exact).abs().max() / exact.abs().max()).item()


def with_first_element(x, number):
    x = x.clone()
    x[(0,) * x.ndim] = number
    return x


NORMS = {
    "layer": (layer_norm, lambda: torch.randn(3, 777)),
    "layer, short rows": (layer_norm, lambda: torch.randn(40, 7)),
    "group": (group_norm, lambda: torch.randn(2, 4, 9, 9)),
    "group, channels-last": (group_norm, lambda: channels_last(2, 6, 17, 19)),
    "instance": (instance_norm, lambda: torch.randn(2, 3, 9, 9)),
    "batch": (batch_norm, lambda: torch.randn(37, 2, 61, 61)),
    "batch, channels-last": (batch_norm, lambda: channels_last(6, 8, 14, 14)),
    "batch, a prime number of rows": (batch_norm, lambda: torch.randn(1031, 5)),
}


@pytest.mark.parametrize(("norm", "make"), NORMS.values(), ids=NORMS)
def test_norms_of_hard_rows(norm, make, compile):
    noise, compiled = make(), compile(norm)
    with recording() as compilations:
        for level in (0.7, 10.1, -1e30, torch.finfo(torch.float32).min):
            assert not compiled(torch.full_like(noise, level)).any(), level
        for x in (noise, with_first_element(noise, 1e6), noise * 1e15):
            assert error(compiled(x), norm(x.double())) < 5e-7
        # All that is lost is the rounding of the mean: at most half of the spacing of 2**-10.
        x = noise * 0.125 + 1e4
        exact = norm(x.double() - 1e4)
        assert (compiled(x) - exact).abs().max() < 2**-11 / 0.125 * (3 if x.shape[-1] == 7 else 1.2)
        x = with_first_element(noise, math.inf)
        assert torch.equal(compiled(x).isfinite(), norm(x).isfinite())
    assert kernels(compilations) and not library_calls(compilations)


@pytest.mark.parametrize(("shape", "dim"), [((4, 100), 1), ((1009, 8), 0), ((140_003,), 0)], ids=str)
def test_deviations_of_any_magnitude(shape, dim, compile):
    def spread(x):
        return *torch.std_mean(x, dim), x.var(dim, correction=0)

    noise, compiled = torch.randn(shape) + 1, compile(spread)
    rows = noise * 1e-26, noise * 1e25, noise * 0.01 + 1e4, with_first_element(noise, 1e6), torch.full(shape, 0.7)
    with recording() as compilations:
        for x in (*rows, with_first_element(noise, math.nan)):
            exact = [each.float() for each in spread(x.double())]
            torch.testing.assert_close(list(compiled(x)), exact, rtol=2e-7, atol=0, equal_nan=True)
    assert kernels(compilations) and not library_calls(compilations)


def test_bfloat16_has_the_range_of_float32(compile):
    compiled = compile(lambda x: x.std(1))
    for scale in (1e-26, 1e25):
        x = (torch.randn(3, 70) * scale).bfloat16()
        torch.testing.assert_close(compiled(x), x.std(1), rtol=2**-7, atol=0)


def test_gradients_of_deviations_and_norms_of_any_magnitude(compile):
    def spreads(x):
        return x.std(1) + x.norm(dim=1)

    def train(function, x):
        result = function(x.requires_grad_())
        return result, torch.autograd.grad(result.sum(), x)

    noise, compiled = torch.randn(3, 70), compile(spreads)
    for x in (noise * 1e-26, noise * 1e15, noise * 1e25, torch.full_like(noise, 0.7)):
        torch.testing.assert_close(train(compiled, x), train(spreads, x), rtol=1e-4, atol=0)


def test_a_strided_batch_norm_takes_huge_numbers_as_eager_does(compile):
    def block(x):
        return batch_norm(x.transpose(2, 3)).relu().sin()

    def train(function):
        torch.manual_seed(0)
        x = (torch.randn(4, 3, 5, 6) * 1e25).requires_grad_()
        result = function(x)
        return result, torch.autograd.grad(result.sum(), x)[0] * 1e25

    torch.testing.assert_close(train(compile(block)), train(block), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_flat_rows_of_other_types(dtype, compile):
    x = torch.tensor([[0.7], [10.1]], dtype=dtype).repeat(1, 777)
    normalized, deviation, mean = compile(lambda x: (layer_norm(x), *torch.std_mean(x, 1)))(x)
    assert not normalized.any() and not deviation.any() and torch.equal(mean, x[:, 0])


@pytest.mark.parametrize("make", [torch.randn, channels_last], ids=["contiguous", "channels-last"])
def test_chunks_serve_every_size(make, compile, target):
    compiled = compile(batch_norm, dynamic=True)
    with recording() as compilations:
        for shape in ((41, 4, 59, 61), (2, 3, 5, 2), (9, 5, 7, 300)):
            x = make(*shape) + 3
            assert error(compiled(x), batch_norm(x.double())) < 5e-7
            assert not compiled(torch.full_like(x, 0.7)).any()
    assert len(compilations) == 1 and len(kernels(compilations)) == (
        3 if target == "triton" else 4
    )  # C also finds weights.


@pytest.mark.parametrize("make", [torch.randn, channels_last], ids=["contiguous", "channels-last"])
def test_one_kernel_reads_a_batch_for_its_statistics(make, compile):
    def train(function):
        torch.manual_seed(0)
        running = torch.zeros(4), torch.ones(4)
        return function(make(48, 4, 56, 56) * 2 + 1, *running), running

    def norm(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    with recording() as compilations:
        assert_same(train(norm), train(compile(norm)), tolerance=1e-3)
    batch = max((item.value for item in compilations[0].plan.program.inputs), key=lambda value: value.bytes_hint)
    readers = [kernel for kernel in kernels(compilations) if batch in kernel.values]
    assert [any(isinstance(node, Reduce) for node in kernel.nodes) for kernel in readers] == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_products_overflow_only_where_eagers_do(dtype, compile):
    def products(x):
        return x[0, :16].prod(), x.t().contiguous().prod(0), x.prod(1), x[:, :2].prod(1)

    x = torch.tensor([1e10, 1e-10], dtype=dtype).repeat(3, 40)
    results = compile(products)(x)
    assert results[0].isfinite()
    torch.testing.assert_close(results, products(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, half: F.group_norm(x, 2, half),
        lambda x, half: F.batch_norm(x, None, None, half, training=True),
        lambda x, half: torch.ops.aten._softmax(half, 0, True),
    ],
    ids=["group norm", "batch norm", "softmax"],
)
def test_types_that_eager_refuses_are_refused(call, compile):
    for function in (call, compile(call)):
        with pytest.raises(RuntimeError, match=r"mixed dtype|half to float"):
            function(torch.randn(2, 4, 3), torch.randn(4).half())
