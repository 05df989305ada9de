"""User-defined backward passes and hooks, including those that write."""

import torch

from tests.support import broken_in_torch_2_11, conformance, ramp, runs_uncompiled
from tests.support.training import mlp, state


@broken_in_torch_2_11("Dynamo's own graph has wrong gradients")
@conformance
def test_function_accumulates_into_its_result(compile):
    """An autograd function that builds its result in place still receives the gradient."""

    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            out = t * 6
            out += 2
            return out

        @staticmethod
        def backward(ctx, grad):
            return grad * 6

    w = ramp(5).requires_grad_()
    out = compile(lambda t: Affine.apply(t))(w)
    out.square().sum().backward()
    return out, w.grad


@runs_uncompiled("backward pass writes to a result")
def test_backward_writes_to_forward_output(compile):
    """A tensor returned by forward and updated by backward shows each value in turn."""

    class Record(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t, tally):
            ctx.save_for_backward(tally)
            return t - 1

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].sub_(grad)
            return grad * 1.5, None

    def f(w):
        tally = w.detach() * 10
        return Record.apply(w, tally), tally

    w = ramp(4).requires_grad_()
    out, tally = compile(f)(w)
    halfway = tally.clone()
    out.square().sum().backward()
    return out, halfway, tally, w.grad


@conformance
def test_backward_that_only_writes(compile):
    """It runs although it gives no gradient to its input, which is no leaf."""

    class Collect(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t, total):
            ctx.save_for_backward(total)
            return t * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].add_(grad)
            return None, None

    w, total = ramp(3).requires_grad_(), torch.zeros(3)
    out = compile(lambda t, total: Collect.apply(t, total))(w.sin(), total)
    (out * w).sum().backward()
    return total, w.grad


@conformance
def test_operator_backward_clears_scratch(compile):
    """A write in an operator's backward that needs no gradient still waits for backward."""

    @torch.library.custom_op("conformance::add_scratch", mutates_args=[])
    def add_scratch(t: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
        return t + scratch

    def remember(ctx, inputs, output):
        ctx.scratch = inputs[1]

    def backward(ctx, grad):
        ctx.scratch.fill_(-1)
        return grad, None

    add_scratch.register_fake(lambda t, scratch: torch.empty_like(t))
    add_scratch.register_autograd(backward, setup_context=remember)
    w, scratch = ramp(4).requires_grad_(), ramp(4) * 5
    out = compile(lambda t, s: add_scratch(t, s))(w, scratch)
    halfway = scratch.clone()
    out.sum().backward()
    return out, halfway, scratch, w.grad


@conformance
def test_backward_reuses_incoming_gradient(compile):
    """A backward may accumulate into a gradient tensor that nothing else uses."""

    class Fork(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            return t + 1, t + 2

        @staticmethod
        def backward(ctx, left, right):
            return left.add_(right)

    w = ramp(4).requires_grad_()
    left, right = compile(lambda t: Fork.apply(t))(w)
    (left * right).sum().backward()
    return left, right, w.grad


@broken_in_torch_2_11("Dynamo's own graph has wrong gradients")
@conformance
def test_one_tensor_in_two_function_slots(compile):
    """A tensor passed to two slots of an autograd function collects both gradients."""

    class Mix(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return 2 * a + 7 * b

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad, 7 * grad

    w = ramp(3).requires_grad_()
    out = compile(lambda t: Mix.apply(t, t))(w)
    out.sum().backward()
    return out, w.grad


@conformance
def test_custom_autograd_function(compile):
    """A straight-through quantiser whose backward pass writes to a buffer, as FP8 scaling does."""

    class Quantise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, amax):
            ctx.save_for_backward(x, amax)
            return (x * 4).round() / 4

        @staticmethod
        def backward(ctx, grad):
            x, amax = ctx.saved_tensors
            amax.copy_(grad.abs().max())
            return grad * (x.abs() < 1), None

    x, amax = torch.randn(4, 8, requires_grad=True), torch.zeros(())
    out = compile(lambda x, amax: Quantise.apply(x.sin() * 2, amax).exp(), fullgraph=True)(x, amax)
    out.sum().backward()
    return out, x.grad, amax


@conformance
def test_hooks(compile):
    """Module hooks record and change activations; tensor hooks change gradients."""
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda module, args, out: seen.append(out.detach()))
    model[3].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    model[0].weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))

    def f(x):
        x.register_hook(lambda grad: grad * 3)
        return model(x)

    x = torch.randn(4, 8, requires_grad=True)
    compile(f, fullgraph=True)(x).square().sum().backward()
    return seen, x.grad, state(model)
