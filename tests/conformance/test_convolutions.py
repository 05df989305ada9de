"""Networks whose inner tensors are kept channels-last, and the pooling between their convolutions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mutsafe_backend.diagnostics.record import recording
from tests.support import assert_matches_eager, assert_same, conformance
from tests.support.plans import library_calls
from tests.support.training import state


@conformance
def test_whatever_observes_a_layout_sees_eagers(compile):
    """Results, views, strides, random numbers, updated inputs and gradients."""
    layers = nn.ModuleList([nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.Conv2d(12, 4, 1, groups=2)])

    def f(x, history):
        features = layers[1](layers[0](x)).relu_()
        history.mul_(0.5).add_(features.detach())
        noisy = F.dropout(features, 0.5) + torch.rand_like(features)
        mixed = layers[2](torch.cat([features, noisy], 1))
        mixed[:, 1:3, 2] *= 2
        return features, features.detach(), mixed.view(2, -1), mixed.as_strided((5,), (7,), 3) * 1, mixed.mean((2, 3))

    x, history = torch.randn(2, 3, 5, 4, requires_grad=True), torch.randn(2, 6, 5, 4)
    results = compile(f, fullgraph=True)(x, history)
    sum(each.square().mean() for each in results).backward()
    return results, history, x.grad, state(layers)


POOLS = [
    lambda x: F.max_pool2d(x, 3, 2, 1),
    lambda x: F.max_pool2d(x, (2, 3), ceil_mode=True, return_indices=True),
    lambda x: F.max_pool2d(x.relu(), 2, (3, 1), 1),
    lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    lambda x: F.avg_pool2d(x, (2, 3), (3, 2), (1, 0), ceil_mode=True),
    lambda x: F.avg_pool2d(x, 2, divisor_override=3),
]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_pooling_with_ties_nan_and_infinity(dynamic, target):
    def case(compile):
        x = torch.randn(2, 5, 9, 8).round().contiguous(memory_format=torch.channels_last)
        x[0, 0, :4, :4], x[1, 2, 0, :2], x[1, 2, -1, -1] = -torch.inf, torch.nan, torch.nan
        inputs = [x.clone().requires_grad_() for _ in POOLS[:: 1 + 2 * dynamic]]
        pool_each = compile(lambda xs: [pool(x) for pool, x in zip(POOLS[:: 1 + 2 * dynamic], xs)], dynamic=dynamic)
        results = pool_each(inputs)
        pooled = [each[0] if isinstance(each, tuple) else each for each in results]
        return results, torch.autograd.grad(pooled, inputs, [torch.randn(each.shape).to(each) for each in pooled])

    with recording() as compilations:
        assert_matches_eager(case, target=target)
    assert target == "aten" or dynamic or not [name for name in library_calls(compilations) if "pool" in name]


@conformance
def test_frozen_batch_norm_in_its_training_form(compile):
    inputs = [torch.randn(sizes, requires_grad=True) for sizes in ((4, 3, 2), (3,), (3,))]
    norm = compile(lambda *args: torch._native_batch_norm_legit(*args, False, 0.1, 1e-5)[0].sin())
    result = norm(*inputs, torch.randn(3), torch.rand(3) + 1)
    return result, torch.autograd.grad(result.sum(), inputs)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_every_kind_of_convolution(dynamic, target):
    def case(compile):
        layers = nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 6, 1), nn.Conv2d(6, 6, 3, groups=6), nn.Conv2d(6, 4, 1, bias=False)),
            *(nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(4, 8, 1, 2), nn.Conv2d(8, 1, 1, padding=1), nn.Conv2d(1, 2, 1)),
        )[: 3 if dynamic else None]
        layers[1].weight.requires_grad_(dynamic)
        x = torch.randn(2, 3, 9, 8, requires_grad=True)
        result = compile(layers, dynamic=dynamic)(x)
        result.square().sum().backward()
        return result, x.grad, state(layers)

    assert_matches_eager(case, target=target)


@pytest.mark.parametrize("groups, inputs, outputs", [(4, 1, 2), (4, 3, 8), (1, 3, 2), (1, 8, 3), (4, 1, 1), (4, 2, 2)])
def test_an_infinity_stays_in_its_pixel_and_its_group(compile, groups, inputs, outputs):
    def finite(convolve):
        with torch.device("cpu"):
            x, tangent = (torch.ones(2, groups * count, 6, 6, dtype=torch.bfloat16) for count in (inputs, outputs))
            weight = torch.ones(groups * outputs, inputs, 1, 1, dtype=torch.bfloat16)
        x[0, ::inputs, 2, 3], tangent[1, ::outputs, 4, 1] = torch.inf, torch.inf
        y = convolve(x.requires_grad_(), weight, groups=groups)
        return y.isfinite(), torch.autograd.grad(y, x, tangent)[0].isfinite()

    assert_same(finite(F.conv2d), finite(compile(lambda *args, **how: F.conv2d(*args, **how) + 1, fullgraph=True)))
