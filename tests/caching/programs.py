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


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


def cube(x):
    return Cube.apply(x) + x * x


def checkpointed_dropout(x):
    return checkpoint(lambda x: F.dropout(x.sin(), 0.4) * x, x, use_reentrant=False)


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))


def _twice(function):
    x = mixed(5).requires_grad_()
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def autograd_function_twice(compile):
    return _twice(compile(cube))


def checkpoint_twice(compile):
    return _twice(compile(checkpointed_dropout))


def control_flow(compile):
    return compile(branches)(mixed(5))


def accumulated_gradient(compile):
    x, weight, count = operands()
    (x @ weight).sum().backward()
    compile(layer)(x[1:], weight, count)[1].backward()
    return x.grad, weight.grad


def optimizer(compile):
    weights = [torch.randn(4, 3, requires_grad=True), torch.randn(4, 3, requires_grad=True)]
    adam = torch.optim.AdamW(weights, lr=0.1)
    step = compile(adam.step)
    for _ in range(2):
        (weights[0] * weights[1].exp()).sum().backward()
        step()
    return weights, [list(state.values()) for state in adam.state.values()]


def effect(compile):
    return compile(lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4)) * 2)(mixed(4, 4))


def is_served(log):
    """Whether graphs were loaded, and none went through the stages."""
    return "is loaded from" in log and "compiled" not in log
