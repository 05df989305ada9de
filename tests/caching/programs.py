"""Cases for the cache and for artifacts. Each takes `compile`, and returns all that can be observed."""

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import mixed, ramp


def shift(x, y):
    x[1:] = x[:-1] + y[1:].sin()
    return x[2:], y * torch.tensor([1.0, 2, 3, 4])


def writes_and_views(compile):
    x, y = ramp(9, 4), mixed(9, 4)
    return compile(shift)(x, y), x


def overlapping_inputs(compile):
    compiled, x = compile(shift), ramp(10, 4)
    return compiled(ramp(9, 4), mixed(9, 4)), compiled(x[1:], x[:-1]), x


def layer(x, weight, count):
    count.add_(1)
    hidden = F.dropout(F.gelu(x @ weight), 0.25)
    return hidden.tanh(), hidden.exp().sum()


def operands(rows=6):
    return mixed(rows, 40).requires_grad_(), (mixed(40, 5) / 9).requires_grad_(), torch.zeros(())


def training(compile):
    x, weight, count = operands()
    first, second = compile(layer)(x, weight, count)
    return first, count, torch.autograd.grad(first.sum() + second, (x, weight))


def unused_result(compile):
    x, weight, count = operands()
    return torch.autograd.grad(compile(layer)(x, weight, count)[0].sum(), (x, weight))


def second_derivative(compile):
    x, weight, count = operands()
    (slope,) = torch.autograd.grad(compile(layer)(x, weight, count)[0].sum(), x, create_graph=True)
    return count, torch.autograd.grad(slope.square().sum(), weight)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def nested_bodies(compile):
    def f(x):
        y = checkpoint(lambda x: Doubling.apply(x).cos(), x, use_reentrant=False)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))

    x = mixed(5).requires_grad_()
    return torch.autograd.grad(compile(f)(x).sum(), x)


def effect(compile):
    return compile(lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4)) * 2)(mixed(4, 4))


def is_served(log):
    """Whether graphs were loaded, and none went through the stages."""
    return "is loaded from" in log and "compiled" not in log
