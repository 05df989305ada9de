"""Backward sees the values that eager's backward sees, whatever is written in between."""

import torch
from torch import nn

from tests.support import conformance, mixed, outcome, ramp
from tests.support.training import mlp, state


@conformance
def test_accumulating_put_is_not_applied_twice(compile):
    """Recomputing an accumulating indexed write for backward does not add its values again."""

    def f(table, rows, extra):
        return (table * 0.1).index_put((rows,), extra, accumulate=True).sin().cos()

    table, extra = ramp(5, 3).requires_grad_(), (ramp(3, 3) / 7).requires_grad_()
    out = compile(f)(table, torch.tensor([4, 1, 4]), extra)
    out.sum().backward()
    return table, out, table.grad, extra.grad


@conformance
def test_backward_needs_value_before_and_after_scatter(compile):
    """Backward sees both the tensor a scatter started from and the scattered result."""

    def f(w, where, values):
        before = w.tanh()
        after = before.clone().scatter_(1, where, values)
        return before.square() * after.exp()

    w, values = (ramp(2, 5) / 9).requires_grad_(), (ramp(2, 2) / 3).requires_grad_()
    out = compile(f)(w, torch.tensor([[0, 3], [4, 1]]), values)
    out.sum().backward()
    return w, out, w.grad, values.grad


@conformance
def test_memory_bank_read_then_overwritten(compile):
    """The gradient uses the rows a memory bank held before the forward overwrote them."""

    def f(query, bank, rows):
        out = (query * bank[rows]).sin()
        bank[rows] = query.detach()
        return out

    query, bank = (ramp(2, 3) / 4).requires_grad_(), ramp(5, 3)
    out = compile(f)(query, bank, torch.tensor([3, 1]))
    out.sum().backward()
    return out, bank, query.grad


@conformance
def test_gradient_uses_buffer_before_its_update(compile):
    """The gradient uses the value a running buffer had before the forward updated it."""

    def f(w, running):
        out = w * (running + 1)
        running.mul_(0.5).add_(w.detach())
        return out

    w, running = ramp(6).requires_grad_(), ramp(6) * 10
    out = compile(f)(w, running)
    out.sum().backward()
    return out, running, w.grad


@conformance
def test_gradient_uses_buffer_before_caller_updates_it(compile):
    """A buffer that eager did not save may be changed by the caller before backward."""

    def f(w, running):
        return w * running.cos()

    w, running = ramp(6).requires_grad_(), ramp(6) / 4
    out = compile(f)(w, running)
    running.add_(1)
    out.sum().backward()
    return out, running, w.grad


@conformance
def test_input_saved_for_backward_then_mutated(compile):
    """Backward sees the old value of an input that is multiplied in place."""

    def f(weight, buffer):
        buffer.mul_(weight)

    weight, buffer = mixed(4).requires_grad_(), mixed(4) + 1
    compile(f)(weight, buffer)
    buffer.sum().backward()
    return buffer, weight.grad


@conformance
def test_batch_norm_twice_before_backward(compile):
    """Two training passes update the running statistics twice and keep both backwards valid."""
    norm = torch.nn.BatchNorm1d(3)
    step = compile(norm)
    batch = ramp(4, 3).sin().requires_grad_()
    (step(batch).pow(3) + step(batch * 2).exp()).sum().backward()
    return dict(norm.named_buffers()), batch.grad, norm.weight.grad


@conformance
def test_frozen_batch_norm_in_training(compile):
    """Evaluation-mode batch norm is differentiated and leaves its running statistics alone."""
    norm, x = nn.BatchNorm2d(4).eval(), torch.randn(2, 4, 3, 3, requires_grad=True)
    out = compile(norm)(x)
    out.square().sum().backward()
    return out, x.grad, norm.weight.grad, dict(norm.named_buffers())


@conformance
def test_write_is_seen_by_autograd(compile):
    """A compiled write to a saved tensor makes the later backward raise."""
    w = torch.randn(4, requires_grad=True)
    scale = torch.randn(4)
    loss = (w * scale).sum()
    compile(lambda t: t.mul_(2))(scale)
    return outcome(loss.backward), scale


@conformance
def test_retain_graph(compile):
    """Two losses are differentiated through one forward pass, so saved tensors must survive."""
    model, x = mlp(), torch.randn(4, 8, requires_grad=True)
    out = compile(model, fullgraph=True)(x)
    out.square().sum().backward(retain_graph=True)
    first = x.grad.clone()
    out.sin().sum().backward()
    return out, first, x.grad, state(model)


@conformance
def test_retain_graph_with_dynamic_shapes(compile):
    """Saved tensors survive a first backward that was compiled ahead of time."""
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 4))
    out = compile(model, dynamic=True)(torch.randn(3, 4))
    out.sum().backward(retain_graph=True)
    out.sum().backward()
    return model[0].weight.grad
