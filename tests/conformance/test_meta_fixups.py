"""Calls for which torch's fake kernels give other types or strides than its real ones."""

import torch
from torch import nn
from torch.nn import functional as F

from ..support import conformance, mixed, outcome, ramp


def _channels_last(*shape):
    return torch.empty_permuted(shape, [0, *range(2, len(shape)), 1]).copy_(ramp(*shape) / 1000)


@conformance
def test_a_loss_has_the_type_of_its_prediction(compile):
    def f(x, target):
        unreduced = F.huber_loss(x, target, reduction="none"), F.soft_margin_loss(x, target, reduction="none")
        return F.huber_loss(x, target) * 2, *unreduced, F.binary_cross_entropy(x, x.flip(0), target)

    return compile(f, fullgraph=True)(ramp(6) / 7, ramp(6).double() / 3)


@conformance
def test_gradients_of_losses_against_a_wider_target(compile):
    """Torch 2.11 refuses them."""
    x, target = mixed(6).requires_grad_(), ramp(6).double() / 3
    loss = compile(lambda x, y: F.mse_loss(x, y) + F.smooth_l1_loss(x, y), fullgraph=True)(x, target)
    return loss, outcome(lambda: torch.autograd.grad(loss, x))


@conformance
def test_an_outer_product_takes_the_type_of_a_scalar_addend(compile):
    return compile(lambda a, x: torch.addr(a, x, x) + 1, fullgraph=True)(torch.tensor(0.1).double(), ramp(3))


@conformance
def test_a_normal_sample_has_the_type_of_its_mean(compile):
    def f(mean, deviation):
        return torch.normal(mean, deviation) + 1, torch.normal(deviation, mean), torch.rand(2)

    return compile(f, fullgraph=True)(ramp(4, 6).bfloat16(), ramp(6))


@conformance
def test_samples_for_transposed_parameters_are_contiguous(compile):
    def f(x):
        return torch.poisson(x), torch._standard_gamma(x), torch.normal(x, x), torch.normal(1.0, x)

    return compile(f, fullgraph=True)(ramp(4, 6).t())


@conformance
def test_strides_of_operators_on_few_channels_last(compile):
    def f(x, volume):
        larger = F.interpolate(x, scale_factor=2, mode="bilinear"), F.interpolate(volume, (3, 5, 5), mode="trilinear")
        shuffled = F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2), F.native_channel_shuffle(x, 2)
        return larger, shuffled, torch.isin(x, x[0, 0, 0]), F.binary_cross_entropy(x, x.contiguous(), reduction="none")

    return compile(f, fullgraph=True)(_channels_last(2, 4, 6, 6), _channels_last(2, 3, 2, 4, 4))


@conformance
def test_strides_of_batch_norm_on_transposed_planes(compile):
    norm, x = nn.BatchNorm2d(4), mixed(2, 4, 5, 3).mT
    return compile(norm, fullgraph=True)(x), compile(norm.eval(), fullgraph=True)(x)


@conformance
def test_wide_float32_convolutions_keep_their_strides(compile):
    """On a GPU they are computed channels-last."""
    model = nn.Sequential(nn.Conv2d(4, 72, 1), nn.BatchNorm2d(72), nn.Tanh(), nn.Conv2d(72, 72, 1))
    x = mixed(2, 4, 3, 3).requires_grad_()
    out = compile(model, fullgraph=True)(x)
    out.square().mean().backward()
    return out, x.grad, model[0].weight.grad, model[3].weight.grad


@conformance
def test_native_dropout_without_a_mode_leaves_its_input_alone(compile):
    return compile(lambda x: torch.native_dropout(x, 0.5, None)[0] + x)(ramp(16))
