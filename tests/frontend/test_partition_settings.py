"""No setting of AOTAutograd or of its partitioner changes a result."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config, partitioners
from torch.utils.checkpoint import checkpoint

from ..support import assert_matches_eager, ramp
from .test_partition import saved_by

RECOMPUTING = [
    {"activation_memory_budget": 0.0},
    {"activation_memory_budget": 0.05},
    {"aggressive_recomputation": True, "ban_recompute_reductions": False},
]


@torch.library.custom_op("mutsafe_tests::undeclared_noise", mutates_args=())
def undeclared_noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


undeclared_noise.register_fake(torch.empty_like)


def draws_of_each_kind(x, w):
    h = F.dropout((x @ w).sin(), 0.4) * torch.rand_like(x)
    h = (h @ w).cos() * torch.bernoulli(x.detach().sigmoid()) + F.rrelu(h, training=True)
    h = checkpoint(lambda t: F.dropout(t.tanh(), 0.3) * 2, h, use_reentrant=False)
    h = h[torch.randperm(6)] * torch.empty_like(h).normal_() * undeclared_noise(x.detach())
    return F.scaled_dot_product_attention(*[h[None, None]] * 3, dropout_p=0.2)[0, 0] * torch.randint(1, 5, (6,))


def draws_in_a_branch(x, w):
    noise = torch.cond(x.sum() > 0, torch.rand_like, torch.randn_like, (x.detach(),))
    return ((x @ w).sin() * noise).cos() @ w


def training_step(fn, settings):
    def case(compile):
        x, w = (torch.randn(6, 6, requires_grad=True) for _ in range(2))
        with config.patch(settings):
            y = compile(fn, fullgraph=True)(x, w)
            y.square().sum().backward()
        return y, x.grad, w.grad, torch.rand(2)

    return case


@pytest.mark.parametrize("settings", RECOMPUTING, ids=str)
def test_backward_uses_the_numbers_that_forward_drew(settings, target):
    assert_matches_eager(training_step(draws_of_each_kind, settings), target=target)


def test_a_branch_that_draws_is_not_repeated(target):
    assert_matches_eager(training_step(draws_in_a_branch, RECOMPUTING[0]), target=target)


def test_settings_meant_for_inductor_are_overridden(target):
    def fn(x, w):
        torch.ops.aten._print("an effect")
        return F.dropout(x @ w, 0.5).sin()

    settings = dict.fromkeys(("functionalize_rng_ops", "unlift_effect_tokens", "force_autograd_cache"), True)
    assert_matches_eager(training_step(fn, settings), target=target)


def test_inputs_written_in_either_pass_under_no_budget(target):
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, counter):
            ctx.save_for_backward(counter)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].add_(1)
            return gradient, None

    def fn(x, state, counter):
        y = (x * (state + counter)).sin()
        state.mul_(2)
        counter.add_(3)
        return Counting.apply(y, counter)

    def case(compile):
        x, state, counter = ramp(4).requires_grad_(), ramp(4) / 3, ramp(4) / 5
        with config.patch(activation_memory_budget=0.0):
            compile(fn, fullgraph=True)(x, state, counter).sum().backward()
        return x.grad, state, counter

    assert_matches_eager(case, target=target)


def test_no_budget_keeps_only_inputs_and_draws(compile):
    def fn(x, w):
        for _ in range(4):
            x = (x @ w).sin()
        return (x * torch.rand_like(x)).sum()

    x, w = (torch.randn(32, 32, requires_grad=True) for _ in range(2))
    with config.patch(activation_memory_budget=0.0):
        assert sum(saved_by(compile(fn), x, w).values()) == 3 * x.nbytes


@pytest.mark.parametrize("name", ["choose_saved_values_set", "solve_min_cut"])
def test_a_wrapped_partitioner_is_refused(name, target, monkeypatch):
    stock = getattr(partitioners, name)
    monkeypatch.setattr(partitioners, name, functools.wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs)))
    case = training_step(lambda x, w: (x @ w).softmax(0), {})
    assert_matches_eager(case, target=target, uncompiled=f"other code has wrapped `{name}`")
