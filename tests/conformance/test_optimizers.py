"""Compiled updates of parameters and of their state."""

import copy
import functools

import torch

from tests.support import conformance
from tests.support.training import adamw, mlp, state, train


def _adamw(model, **keywords):
    """On a GPU, Dynamo makes the optimizer capturable, which moves its count of steps there. Eager's must match."""
    return adamw(model, capturable=next(model.parameters()).is_cuda, **keywords)


def optimizer_steps(compile, make):
    model = mlp()
    optimizer = make(model)
    step = compile(optimizer.step)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        step()
    return state(model), [dict(sorted(s.items())) for s in optimizer.state.values()]


@conformance
def test_optimizer_step_foreach(compile):
    """A compiled foreach AdamW step updates parameters and state in place."""
    return optimizer_steps(compile, lambda model: _adamw(model, foreach=True))


@conformance
def test_optimizer_step_single_tensor(compile):
    """Compiled per-tensor steps of AdamW with amsgrad and of Nesterov SGD."""
    sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=False)
    return (
        optimizer_steps(compile, lambda model: _adamw(model, foreach=False, amsgrad=True)),
        optimizer_steps(compile, lambda model: sgd(model.parameters())),
    )


@conformance
def test_ema(compile):
    """An exponential moving average of the weights, with a decay that changes on every step."""
    model = mlp()
    average = copy.deepcopy(model)

    @torch.no_grad()
    def update(decay):
        ours, theirs = list(average.parameters()), list(model.parameters())
        torch._foreach_lerp_(ours[:2], theirs[:2], 0.1)
        for a, p in zip(ours[2:], theirs[2:]):
            a.mul_(decay).add_(p * (1 - decay))

    update = compile(update, fullgraph=True)
    for decay in (0.5, 0.9, 0.99):
        train(model, torch.optim.SGD(model.parameters(), lr=0.5), lambda: model(torch.randn(4, 8)).std(), 1)
        update(decay)
    return state(average)


@conformance
def test_fused_optimizer_operators(compile):
    """They write several lists at once, of which one may be empty, and unscale the gradients on the way."""

    def step(parameters, gradients, means, squares, count, found_inf):
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, torch.full((), 0.5))
        count += 1
        rates = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
        lists = parameters, gradients, means, squares, [], [count] * 2
        torch._fused_adamw_(*lists, **rates, amsgrad=False, maximize=False, found_inf=found_inf)
        return parameters[0] * 2

    flat = torch.randn(12)
    lists = [list(flat.split(6)), *([torch.rand(6), torch.rand(6)] for _ in range(3))]
    count, found_inf, compiled = torch.zeros(()), torch.zeros(()), compile(step)
    return [compiled(*lists, count, found_inf) for _ in range(2)], flat, lists, count, found_inf
