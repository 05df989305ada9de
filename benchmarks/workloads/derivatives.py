"""Losses that contain a gradient, each taken with plain `torch.autograd.grad`."""

import itertools
import math

import torch
from torch import Tensor, nn

from .case import Case, Setting


def _perceptron(widths: list[int], activation: type[nn.Module]) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _gradient(result: Tensor, wrt: Tensor) -> Tensor:
    return torch.autograd.grad(result.sum(), wrt, create_graph=True)[0]


def physics_informed(setting: Setting) -> Case:
    """The residual of Burgers' equation, which has a second derivative, and its initial condition."""
    count, width, depth = setting.pick(tiny=(64, 16, 2), cpu=(8192, 64, 4), gpu=(131_072, 128, 6))
    network = _perceptron([2, *[width] * depth, 1], nn.Tanh).to(setting.device, setting.dtype)

    def loss(points: Tensor, start: Tensor) -> Tensor:
        u = network(points)[:, 0]
        u_x, u_t = _gradient(u, points).unbind(1)
        u_xx = _gradient(u_x, points)[:, 0]
        residual = u_t + u * u_x - 0.01 / math.pi * u_xx
        return residual.square().mean() + (network(start)[:, 0] + torch.sin(math.pi * start[:, 0])).square().mean()

    inputs = setting.randn(count, 2, grad=True), setting.randn(count // 16, 2)
    return Case(loss, inputs, list(network.parameters()), takes_gradients=True)


def force_field(setting: Setting) -> Case:
    """Continuous-filter convolutions, as in SchNet, trained on an energy and on its gradient."""
    atoms, width, depth = setting.pick(tiny=(16, 16, 1), cpu=(512, 64, 3), gpu=(8192, 128, 3))
    centres = torch.linspace(0, 5, 32).to(setting.device, setting.dtype)
    embedding, readout = nn.Embedding(10, width), _perceptron([width, width // 2, 1], nn.SiLU)
    filters = [_perceptron([len(centres), width, width], nn.SiLU) for _ in range(depth)]
    updates = [_perceptron([width, width, width], nn.SiLU) for _ in range(depth)]
    modules = nn.ModuleList([embedding, readout, *filters, *updates]).to(setting.device, setting.dtype)

    def loss(positions: Tensor, species: Tensor, senders: Tensor, receivers: Tensor, forces: Tensor) -> Tensor:
        distances = (positions[senders] - positions[receivers]).norm(dim=1, keepdim=True)
        basis = torch.exp(-10 * (distances - centres) ** 2)
        cutoff = (torch.cos(distances * math.pi / 5) + 1) / 2 * (distances < 5)
        features = embedding(species)
        for weigh, update in zip(filters, updates):
            messages = features[senders] * weigh(basis) * cutoff
            features = features + update(torch.zeros_like(features).index_add(0, receivers, messages))
        energy = readout(features).sum()
        return (energy / atoms).square() + (_gradient(energy, positions) + forces).square().mean()

    receivers = torch.arange(atoms, device=setting.device).repeat_interleave(24)
    senders = (receivers + 1 + setting.indices(atoms - 1, len(receivers))) % atoms
    inputs = setting.randn(atoms, 3, grad=True), setting.indices(10, atoms), senders, receivers, setting.randn(atoms, 3)
    return Case(loss, inputs, list(modules.parameters()), takes_gradients=True)


def gradient_penalty(setting: Setting) -> Case:
    """The loss of a WGAN-GP critic, which is a stack of strided convolutions."""
    batch, side, width = setting.pick(tiny=(2, 16, 4), cpu=(32, 32, 32), gpu=(256, 64, 64))
    channels = [3, width, 2 * width, 4 * width]
    stages = [(nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU(0.2)) for pair in itertools.pairwise(channels)]
    critic = nn.Sequential(*itertools.chain(*stages), nn.Flatten(), nn.Linear(channels[-1] * (side // 8) ** 2, 1))
    critic.to(setting.device, setting.dtype)

    def loss(real: Tensor, fake: Tensor) -> Tensor:
        share = torch.rand(batch, 1, 1, 1, device=real.device, dtype=real.dtype)
        mixed = (share * real + (1 - share) * fake).requires_grad_()
        slopes = _gradient(critic(mixed), mixed).flatten(1).norm(dim=1)
        return critic(fake).mean() - critic(real).mean() + 10 * (slopes - 1).square().mean()

    inputs = setting.randn(batch, 3, side, side), setting.randn(batch, 3, side, side)
    return Case(loss, inputs, list(critic.parameters()), takes_gradients=True)


ALL = (physics_informed, force_field, gradient_penalty)
