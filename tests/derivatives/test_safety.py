"""Writes between the passes, what a first derivative keeps alive, and what must raise."""

import weakref

import pytest
import torch
from torch.autograd import grad
from torch.autograd.function import once_differentiable
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from mutsafe_backend import UnsupportedError
from tests.support import conformance

from .orders import derivatives, leaf


@conformance
def test_writes_that_eager_allows_change_nothing(compile):
    x, scale, direction = leaf(3), torch.randn(3), torch.randn(3)
    inner = x * 1
    y = compile(lambda x, scale: x.exp() * scale)(inner, scale)
    inner.mul_(3), y.add_(1)
    (gradient,) = grad(y, x, direction, create_graph=True)
    scale.zero_(), direction.zero_(), gradient.mul_(2)
    return grad(gradient.square().sum(), x)


def test_a_write_that_eager_refuses_raises(compile):
    x = leaf(3)
    inner = x * 1
    (gradient,) = grad(compile(torch.sin)(inner).sum(), x, create_graph=True)
    inner.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient.sum().backward()


@conformance
def test_a_plain_backward_pass_leaves_what_the_second_order_needs(compile):
    x, w = leaf(40, 40), leaf(40, 40)
    loss = compile(lambda x, w: ((x @ w / 8).tanh() @ w / 8).tanh().mean())(x, w)
    (gradient,) = grad(loss, x, create_graph=True)
    first = grad(loss, w, retain_graph=True)
    return first, [grad(gradient.sum(), w, retain_graph=again) for again in (True, False)]


@conformance
def test_a_checkpoint_around_the_call_recomputes_what_it_saves(compile):
    x = leaf(3)
    return derivatives(checkpoint(compile(lambda x: x.sin().exp()), x * 2, use_reentrant=False), [x])


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand_like(gradient)


def test_numbers_that_backward_draws_serve_the_second_order_too(compile):
    x = leaf(5)
    (gradient,) = grad(compile(lambda x: Noisy.apply(x.square() / 2))(x).sum(), x, create_graph=True)
    torch.testing.assert_close(grad(gradient.sum(), x)[0] * x, gradient)


def test_an_input_that_backward_does_not_need_is_freed(compile):
    inner = leaf(3) * 1
    memory = weakref.ref(inner.untyped_storage())
    y = compile(torch.exp)(inner)
    del inner
    assert y.requires_grad and memory() is None


@conformance
def test_no_derivative_is_sent_to_an_input_that_was_detached(compile):
    x = leaf(3)
    state = x.exp()
    state.sum().backward()  # Its graph is gone, as between the steps of a truncated recurrence.
    return derivatives(compile(lambda x, state: x.sin() * state.detach())(x, state), [x])


def test_two_zeros_in_a_scattered_product_raise_as_they_do_in_eager(compile):
    x = torch.zeros(2, requires_grad=True)
    product = compile(lambda x: torch.ones(1).scatter_reduce(0, torch.tensor([0, 0]), x, "prod"))(x)
    with pytest.raises(RuntimeError, match="two zeros"):
        grad(grad(product.sum(), x, create_graph=True)[0].sum(), x)


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


IMPOSSIBLE = {
    "once_differentiable": (lambda x: Once.apply(x), leaf),
    "no second derivative of cond": (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), leaf),
    "is not implemented": (lambda x: torch.nn.functional.hardsigmoid(x), leaf),
    "other than plain tensors": (
        torch.exp,
        lambda *shape: TwoTensor(torch.ones(shape), torch.ones(shape)).requires_grad_(),
    ),
}


@pytest.mark.parametrize("cause", IMPOSSIBLE)
def test_what_is_impossible_raises_only_when_it_is_asked_for(cause, compile):
    function, make = IMPOSSIBLE[cause]
    x = make(3, 2)
    (gradient,) = grad(compile(function)(x * 1).sum(), x, create_graph=True)
    assert torch.allclose(gradient, grad(function(x).sum(), x)[0], atol=1e-5)
    with pytest.raises(UnsupportedError, match=cause):
        grad((gradient + x).sum(), x)


@conformance
def test_a_product_with_a_complex_number(compile):
    x = leaf(3)
    return derivatives(compile(lambda x: (1j * x).exp().real)(x), [x])
