"""Kernels for CUDA tensors compute what ATen's CUDA kernels do, bit for bit.

Each case has a formula in CPU operators that takes the steps of ATen's CUDA source. Without a GPU, the program is
compiled for fake CUDA tensors and its kernels run in Triton's interpreter. On a GPU, eager must give the formula too.
"""

import math
from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from benchmarks.triton_plans import without_running
from mutsafe_backend import backend
from mutsafe_backend.compat.fakes import FakeTensorMode
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Invoke
from mutsafe_backend.ir.program import defined_by
from mutsafe_backend.ir.values import Value, View
from mutsafe_backend.lowering import lower
from tests.support import Compiler

from .conftest import NO_GPU

aten = torch.ops.aten
_ODD = 0.309  # Its reciprocal in float32 is not the rounded reciprocal in float64.


def _in_order(function):
    """Dynamo orders a graph's inputs as they are first looked at."""
    return lambda *args: [each.dim() for each in args] and function(*args)


def _lower_onto_the_cpu(*args, **kwargs):
    program, externals = lower(*args, **kwargs)
    inputs = [item.value for item in program.inputs if isinstance(item, View)]
    for value in (*inputs, *(item for node in program.nodes for item in defined_by(node))):
        if isinstance(value, Value):
            object.__setattr__(value, "device", torch.device("cpu"))
    return program, externals


def _interpreted(function, args):
    """Tensors without dimensions stay on the host."""

    def fake(x):
        device = "cuda" if x.ndim else "cpu"
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    compiled = Compiler(target="triton", strict=True)(_in_order(function), fullgraph=True)
    onto_the_cpu = mock.patch.object(backend, "lower", _lower_onto_the_cpu)
    with FakeTensorMode(), without_running(), onto_the_cpu, recording() as compilations:
        compiled(*map(fake, args))
    (compilation,) = compilations
    assert all(step.call.function == "aten.item.default" for step in compilation.plan.work if isinstance(step, Invoke))
    return [compilation.launcher.run(list(args))]


def _on_a_gpu(function, args):
    args = [x.cuda() if x.ndim else x for x in args]
    return function(*args), Compiler(target="triton", strict=True)(function, fullgraph=True)(*args)


@pytest.fixture(params=[_interpreted, pytest.param(_on_a_gpu, marks=NO_GPU)], ids=["interpreted", "cuda"])
def check(request):
    def check(function, expected, *args):
        for results in request.param(function, args):
            for place, pair in enumerate(zip(tree_leaves(results), expected, strict=True)):
                torch.testing.assert_close(
                    pair[0].cpu(), pair[1], rtol=0, atol=0, equal_nan=True, msg=lambda text, n=place: f"{n}: {text}"
                )

    return check


def _f32(number):
    return torch.tensor(number, dtype=torch.float32)


def _fma(a, b, c):
    return (torch.as_tensor(a).double() * b.double() + torch.as_tensor(c).double()).float()


def _floored(x, divisor):
    remainder = torch.stack([each.fmod(divisor) for each in x.float()])
    quotient = (x.float() - remainder) * (1 / divisor) - (remainder * divisor < 0).float()
    return (quotient.floor() + (quotient - quotient.floor() > 0.5)).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_division_by_a_host_scalar_multiplies_by_its_reciprocal(check, dtype):
    def function(x, host):
        truncated = x.div(0.1, rounding_mode="trunc")
        return x / _ODD, x / host, (x / 0.1).floor(), truncated, x // 0.1, x // -host, x / 0, x // 0, host / x

    x, host = (torch.arange(-500, 500) / 10).to(dtype), torch.tensor(_ODD, dtype=torch.float64)
    assert _f32(1 / _ODD) != 1 / _f32(_ODD)
    odd, tenths = ((x.float() * _f32(1 / divisor)).to(dtype) for divisor in (_ODD, 0.1))
    truncated = (x.float() * (1 / _f32(0.1))).trunc().to(dtype)
    floored = _floored(x, _f32(0.1)), _floored(x, _f32(-_ODD))
    check(function, [odd, odd, tenths.floor(), truncated, *floored, x / 0, x / 0, host.to(dtype) / x], x, host)


def test_integers_and_sizes_are_divided_alike(check):
    x = torch.arange(1000)
    check(lambda x: (x / 7, x / len(x), x // 7), [x * _f32(1 / 7), x * _f32(1 / 1000), x // 7], x)


def test_a_float_that_changes_between_calls_is_not_rounded_before_its_reciprocal():
    def function(x, host):
        return x / torch.ops.prims.convert_element_type(host, torch.float32), x / host.float()

    x = torch.randn(256)
    quotients = [x * _f32(1 / _ODD), x * _f32(1 / _f32(_ODD).item())]
    (got,) = _interpreted(function, [x, torch.tensor(_ODD, dtype=torch.float64)])
    assert all(map(torch.equal, got, quotients))


def test_foreach_divides_by_a_list_of_scalars_only_in_its_own_kernel(check):
    def function(x, gapped):
        return torch._foreach_div([x], _ODD), torch._foreach_div([x], [_ODD]), torch._foreach_div([gapped], [_ODD])

    x, gapped = torch.randn(256), torch.randn(512)[::2]
    check(function, [x * _f32(1 / _ODD), x / _ODD, gapped * _f32(1 / _ODD)], x, gapped)


def test_products_are_fused_with_the_sums_that_take_them(check):
    def function(x, y, z):
        scaled = x.add(y, alpha=0.3), x.sub(y, alpha=0.3), x.addcmul(y, z, value=0.3), x.addcdiv(y, z, value=0.3)
        return *scaled, x.addcmul(y, z), x.lerp(y, 0.3), x.lerp(y, 0.9), x * y + z

    x, y, z, alpha = *torch.randn(3, 256).clone().unbind(), _f32(0.3)
    scaled = _fma(alpha, y, x), _fma(-alpha, y, x), _fma(alpha, y * z, x), _fma(alpha, y / z, x)
    lerps = _fma(alpha, y - x, x), _fma(_f32(0.9) - 1, y - x, y)
    check(function, [*scaled, _fma(y, z, x), *lerps, x * y + z], x.clone(), y.clone(), z.clone())


def test_half_precision_rounds_between_steps(check):
    def function(x, y):
        return aten.sigmoid_backward(x, y), aten.tanh_backward(x, y), x**3, x**-2, F.mse_loss(x, y, reduction="none")

    x, y = (torch.randn(256) * torch.logspace(-1, 3, 256)).half(), torch.rand(256).half()
    check(function, [x * (1 - y) * y, x * (1 - y * y), x * x * x, 1 / (x * x), (x - y) * (x - y)], x, y)


def test_robust_losses_round_the_error_and_the_limit(check):
    x, y, limit = torch.randn(256).half(), torch.randn(256).half(), torch.tensor(0.7).half().float()
    distance = (x - y).abs().float()
    huber = torch.where(distance < limit, 0.5 * distance * distance, limit * (distance - 0.5 * limit))
    check(lambda x, y: [F.huber_loss(x, y, "none", 0.7)], [huber.half()], x, y)


def test_which_scalars_are_rounded_to_half_precision(check):
    def function(x, y, host):
        return x * host, x.lerp(y, host), x.addcmul(y, host), F.threshold(x, 0.3, 5), aten.threshold_backward(y, x, 0.3)

    x, y, host = torch.linspace(0.29, 0.31, 256).half(), torch.randn(256).half(), _f32(0.3)
    rounded = host.half()
    assert (x == rounded).any() and rounded > host
    fused = _fma(rounded, y.float() - x.float(), x).half(), _fma(rounded, y, x).half()
    cut = torch.where(x <= rounded, 5, x), torch.where(x <= rounded, 0, y)
    check(function, [(x.float() * host).half(), *fused, *cut], x, y, host)


def test_a_sixth_has_float32_precision(check):
    x = torch.randn(256, dtype=torch.float64) * 3
    ramp, sixth = (x + 3).clamp(0, 6), _f32(1 / 6).item()
    check(lambda x: (F.hardsigmoid(x), F.hardswish(x)), [ramp * sixth, x * ramp * sixth], x)


def test_a_nan_passes_the_gradient_on(check):
    def function(grad, x):
        elu = aten.elu_backward(grad, 1, 1, 1, False, x)
        return elu, aten.hardtanh_backward(grad, x, -1, 1), aten.hardswish_backward(grad, x)

    grad = torch.randn(64)
    check(function, [grad] * 3, grad, torch.full([64], math.nan))


def test_a_range_is_computed_in_float32(check):
    expected = _fma(_f32(0.1), torch.arange(1000), _f32(0.3))
    check(lambda x: [x + torch.arange(0.3, 100.25, 0.1, device=x.device)], [expected], torch.zeros(1000))


def test_floats_beyond_an_integer_type_saturate(check):
    x, limits = torch.tensor([math.inf, -math.inf, 3e30, -3e30, -2.7]), torch.iinfo(torch.int64)
    wide = torch.tensor([limits.max, limits.min] * 2 + [-2])
    narrow = torch.tensor([2**31 - 1, -(2**31)] * 2 + [-2], dtype=torch.int32)
    check(lambda x: (x.long(), x.int(), torch.full_like(x, 3e30).long()), [wide, narrow, wide[:1].repeat(5)], x)


def test_a_mean_multiplies_by_a_rounded_factor(check):
    x = torch.randint(4000, (30, 7)).float()
    narrowed = (x.half().float().sum(1) * _f32(30 / 210)).half()
    assert not torch.equal(x.sum(1) * _f32(30 / 210), x.mean(1))
    check(lambda x: (x.mean(1), x.mean(1, dtype=torch.float16)), [x.sum(1) * _f32(30 / 210), narrowed], x)


def test_the_backward_of_softmax_rounds_its_products(check):
    grad, y = torch.randn(40, 2).bfloat16(), torch.randn(40, 2).softmax(1).bfloat16()
    product = (grad * y).float()
    expected = _fma(-y.float(), product.sum(1, keepdim=True), product).bfloat16()
    check(lambda grad, y: aten._softmax_backward_data(grad, y, 1, torch.bfloat16), [expected], grad, y)


def test_group_norm_takes_its_epsilon_in_half_precision(check):
    x = torch.tensor([[[0.0, 1.0]], [[3.0, 3.0]]], dtype=torch.float16)
    expected = torch.tensor([[[-1.0, 1.0]], [[math.nan, math.nan]]], dtype=torch.float16)
    check(lambda x: F.group_norm(x, 1, eps=1e-12), [expected], x)


def test_group_norm_rounds_its_statistics_before_torch_2_13(check):
    """The mean of these two lies halfway between two numbers of their type."""
    x = torch.tensor([[[256.0, 258.0]]], dtype=torch.bfloat16)
    expected = torch.tensor([[[0.0, 2.0] if torch.__version__ < "2.13" else [-1.0, 1.0]]], dtype=torch.bfloat16)
    check(lambda x: F.group_norm(x, 1), [expected], x)


def test_deviations_accumulate_in_float32(check):
    x = torch.tensor([[0.7], [1e30], [torch.finfo(torch.float32).min]]).repeat(1, 777)
    x = torch.cat([x, torch.randn(1, 777) * 1e-26, torch.randn(1, 777) * 1e25])
    check(lambda x: x.std(1), [torch.tensor([0, 0, 0, 0, math.inf])], x)
