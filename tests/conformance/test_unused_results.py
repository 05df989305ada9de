"""A result that gets no gradient has no effect on backward."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mutsafe_backend.diagnostics.record import recording
from tests.support import assert_matches_eager, conformance, ramp
from tests.support.plans import library_calls


def infinite_derivatives(a, b):
    return a.sin(), (a * 0).sqrt(), (b - b).norm().sqrt() + a.sum()


def pieces_of_one_tensor(a, b):
    first, second = (a * b).chunk(2)
    return first.exp(), second.log(), torch.stack([first, b[:2]]).softmax(0)


def views_and_numbers_among_them(a, b):
    hidden = F.layer_norm(a, (6,)) * b
    return a[1:], hidden.argmax(), hidden.t(), hidden[0], b.cos(), None, b.detach() * 2


def updated_input(a, b):
    doubled = a * 2
    state = b.sin()
    state[1:].mul_(doubled[:3])
    return state, checkpoint(lambda x: x.tanh().cumsum(0), doubled, use_reentrant=False)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("f", [infinite_derivatives, pieces_of_one_tensor, views_and_numbers_among_them, updated_input])
def test_gradients_of_each_result_and_of_pairs(f, dynamic, target):
    def case(compile):
        inputs = [(ramp(4, 6) / 9).requires_grad_() for _ in range(2)]
        results = [each for each in compile(f, dynamic=dynamic)(*inputs) if each is not None and each.requires_grad]
        choices = [*([each] for each in results), *itertools.pairwise(results)]
        losses = (sum(each.cos().sum() for each in chosen) for chosen in choices)
        found = [torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True) for loss in losses]
        return [
            [each if each is None else each.clone(memory_format=torch.contiguous_format) for each in pair]
            for pair in found
        ]

    assert_matches_eager(case, target=target)


@conformance
def test_input_written_under_autograd_beside_an_unused_result(compile):
    def f(state, a, b):
        state.mul_(a)
        return (b * 0).sqrt(), a.exp()

    leaves = [ramp(3).requires_grad_() for _ in range(3)]
    state = leaves[0].clone()
    _, used = compile(f)(state, *leaves[1:])
    return [torch.autograd.grad(end.sum(), leaves, retain_graph=True, allow_unused=True) for end in (state, used)]


class Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t * 2

    @staticmethod
    def backward(ctx, grad):
        return None


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("stop", ["eager", "compiled"])
def test_an_only_result_whose_user_sends_no_gradient(stop, dynamic, target):
    def case(compile):
        a, b = torch.zeros(3, requires_grad=True), ramp(3).requires_grad_()
        root = compile(lambda a, b: (a * b).sqrt(), dynamic=dynamic)(a, b)
        stopped = compile(lambda t: Stop.apply(t))(root) if stop == "compiled" else Stop.apply(root)
        (stopped + a).sum().backward()
        return a.grad, b.grad

    assert_matches_eager(case, target=target)


@conformance
def test_a_result_without_a_derivative_keeps_its_history(compile):
    """The input that is only compared stays detached, so its spent graph is not run again."""
    w = ramp(4).requires_grad_()
    spent = w.exp()
    spent.sum().backward()
    count = compile(lambda hidden, other: hidden.norm(0) * (other > 1))(w * 2, spent)
    return count, torch.autograd.grad(count.sum(), w, allow_unused=True)


def test_an_unused_head_costs_backward_nothing(compile):
    x, heads = torch.randn(40, 48), [torch.randn(48, 48, requires_grad=True) for _ in range(2)]
    with recording() as compilations:
        compile(lambda: [(x @ head).tanh() for head in heads])()[0].sum().backward()
    assert library_calls(compilations, "backward") == ["aten.mm.default"]
    assert heads[1].grad is None
