"""Recomputed regions repeat their writes and their random numbers exactly once for each backward."""

import functools

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support import conformance, ramp
from tests.support.training import mlp, state


@conformance
def test_checkpointed_indexed_writes_two_backwards(compile):
    """Indexed writes recomputed under a checkpoint give the same gradient on each backward."""

    def block(w, rows, extra):
        work = w * 0.2
        work.index_add_(0, rows, extra)
        work[rows[:1]] = 0.5
        return work.sin()

    def f(w, rows, extra):
        return checkpoint(block, w, rows, extra, use_reentrant=False)

    w, extra = ramp(4, 3).requires_grad_(), (ramp(3, 3) / 5).requires_grad_()
    out = compile(f)(w, torch.tensor([2, 0, 0]), extra)
    first = torch.autograd.grad(out.sum(), (w, extra), retain_graph=True)
    return w, out, first, torch.autograd.grad(out.sum(), (w, extra))


@conformance
def test_in_place_activation_under_checkpoint(compile):
    """An in-place activation inside a checkpointed region is part of the gradient."""

    def block(a, b):
        return F.elu_(a @ b).square()

    def f(a, b):
        return checkpoint(block, a, b, use_reentrant=False)

    a, b = ramp(3, 4).sin().requires_grad_(), ramp(4, 2).cos().requires_grad_()
    out = compile(f)(a, b)
    out.sum().backward()
    return out, a.grad, b.grad


def checkpointed(compile, p, **kwargs):
    model, x = mlp(), torch.randn(4, 8, requires_grad=True)

    def f(x):
        for _ in range(2):
            x = checkpoint(lambda x: F.dropout(model(x), p).sin(), x, use_reentrant=False, **kwargs)
        return x

    out = compile(f, fullgraph=True)(x)
    out.square().sum().backward()
    return out, x.grad, state(model), torch.rand(4)


@conformance
def test_checkpoint_with_dropout(compile):
    """Activation checkpointing replays the forward pass's dropout mask."""
    return checkpointed(compile, 0.3)


@conformance
def test_checkpoint_selective(compile):
    """Selective checkpointing saves the matrix products and recomputes the rest."""
    saved = [torch.ops.aten.addmm.default]
    return checkpointed(compile, 0.0, context_fn=functools.partial(create_selective_checkpoint_contexts, saved))
