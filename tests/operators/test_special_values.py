"""NaN, infinities and numbers beyond a type's range, where eager's answer is not the obvious one."""

import math

import pytest
import torch
from torch.nn import functional as F

from mutsafe_backend.ir.expr import const
from mutsafe_backend.lowering.ops import activations

from ..support import assert_matches_eager, conformance

_ACTIVATIONS = (F.elu, F.celu, F.selu, F.hardswish, F.hardtanh, F.hardshrink, F.softshrink, lambda x: x.logit(0.1))


@pytest.mark.parametrize(
    ("shape", "dynamic"),
    [((64,), False), ((64,), True), ((3,), False), ((64, 2), False)],
    ids=["vector code", "dynamic", "short", "with gaps"],
)
def test_gradients_at_nan(target, shape, dynamic):
    def activate(inputs):
        return [f(x) for f, x in zip(_ACTIVATIONS, inputs)]

    def case(compile):
        inputs = [torch.full(shape, math.nan).view(shape[0], -1)[:, 0].requires_grad_() for _ in _ACTIVATIONS]
        results = compile(activate, fullgraph=True, dynamic=dynamic)(inputs)
        return torch.autograd.grad(results, inputs, [torch.ones(shape[0]) for _ in results])

    assert_matches_eager(case, target=target)


@conformance
def test_floats_beyond_an_integer_type(compile):
    """Constants are cast as variables are, although a compiler may fold them as it likes."""

    def f(x):
        constants = [torch.full_like(x, number) for number in (math.nan, math.inf, -3e38, 3e9)]
        floats = torch.cat([*constants, constants[3] * 1e20, x.masked_fill(x > 0, -math.inf), x])
        integers = [
            each.to(dtype) for each in (floats, *constants) for dtype in (torch.int64, torch.int32, torch.uint8)
        ]
        return integers, x.double().add(2**32).to(torch.uint8), torch.zeros(5, dtype=torch.int16).copy_(constants[2])

    return compile(f, fullgraph=True)(torch.tensor([math.nan, 3e9, -3e9, 300.5, -7.5]))


@conformance
def test_gelu_of_infinities(compile):
    def f(x):
        return F.gelu(x), F.gelu(x, approximate="tanh"), F.gelu(x[::3]), F.gelu(x[:1]), F.gelu(x.bfloat16())

    return compile(f, fullgraph=True)(torch.tensor([math.inf, -math.inf]).repeat(32))


def test_gelu_follows_a_library_that_makes_nan_of_infinity(compile, target, monkeypatch):
    """As oneDNN does with AVX-512."""
    monkeypatch.setattr(activations, "_onednn_gelu", lambda *_: const(math.nan, torch.float32))
    x = torch.tensor([math.inf, 30.0], device="cpu")
    assert target == "aten" or compile(F.gelu, fullgraph=True)(x).isnan().tolist() == [True, False]


@conformance
def test_half_precision_losses_overflow_and_lose_digits_as_in_eager(compile):
    """A squared error of 300 is infinite in float16, and 2 / 70000 is subnormal."""
    x, target = torch.full([70000], 300.0, dtype=torch.float16, requires_grad=True), torch.zeros(70000).half()
    loss = compile(F.mse_loss, fullgraph=True)(x, target)
    return loss, torch.autograd.grad(loss, x)[0].view(torch.int16)
