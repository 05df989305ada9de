"""Gradients through scatters, and through writes that autograd does or does not track."""

import torch
from torch import nn

from tests.support import conformance, mixed, ramp, runs_uncompiled
from tests.support.training import train


@conformance
def test_slice_scatter_gradient_under_sum(compile):
    """The gradient of a summed slice scatter is zero on the replaced slice only."""

    def f(canvas, strip, weight):
        return (torch.slice_scatter(canvas, strip, 1, 0, 3).sum(1) * weight).sum()

    canvas, strip = ramp(2, 7, 5).requires_grad_(), ramp(2, 3, 5).requires_grad_()
    total = compile(f)(canvas, strip, ramp(2, 5))
    total.backward()
    return total, canvas.grad, strip.grad


@conformance
def test_diagonal_scatter_gradient_under_sum(compile):
    """The gradient of a summed diagonal scatter is zero on that diagonal only."""

    def f(matrix, band):
        return torch.diagonal_scatter(matrix, band, -1).sum()

    matrix, band = ramp(4, 6).requires_grad_(), ramp(3).requires_grad_()
    total = compile(f)(matrix, band)
    total.backward()
    return total, matrix.grad, band.grad


@conformance
def test_strided_view_of_activation_updated(compile):
    """Updating a strided view of an activation changes the activation and its gradient."""

    def f(part):
        part.mul_(5)

    w = ramp(7).requires_grad_()
    act = w + 1
    compile(f)(act[1::3])
    act.square().sum().backward()
    return act, w.grad


@conformance
def test_detached_write_to_view_of_leaf(compile):
    """A write that is hidden from autograd stays hidden when it reaches the input."""

    def f(x):
        x.detach().clamp_(-2, 3)

    leaf = mixed(8).requires_grad_()
    return compile(f)(leaf[2:6]), leaf


@runs_uncompiled("shares written memory")
def test_gradient_through_written_detached_alias(compile):
    """The history of a written detached alias is kept apart from that of its base."""

    def f(x):
        alias = x.detach()
        alias[1:] = x[:-1] * 2
        return alias

    x = mixed(4).requires_grad_()
    out = compile(f)(x)
    (out * mixed(4)).sum().backward()
    return out, x, x.grad


@conformance
def test_embedding_backward(compile):
    """Dense embedding gradients with repeated indices, padding, frequency scaling and bags."""
    model = nn.ModuleList(
        [nn.Embedding(7, 4, padding_idx=0), nn.Embedding(7, 4, scale_grad_by_freq=True), nn.EmbeddingBag(7, 4)]
    )
    ids = torch.tensor([[0, 1, 1, 6], [1, 3, 0, 3]])
    f = compile(lambda ids: sum(table(ids).sin().sum() for table in model), fullgraph=True)
    return train(model, torch.optim.SGD(model.parameters(), lr=0.1), lambda: f(ids))
