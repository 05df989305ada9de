"""Control flow, nested regions, function transforms and tensor subclasses."""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.two_tensor import TwoTensor

from tests.support import broken_in_torch_2_11, conformance, ramp, runs_uncompiled
from tests.support.training import mlp


@conformance
def test_cond(compile):
    """Both branches of torch.cond, with gradients."""
    model, results = mlp(), []

    def f(x):
        return torch.cond(x.sum() > 0, lambda x: model(x).softmax(-1), lambda x: F.silu(x) * 2, (x,))

    f = compile(f, fullgraph=True)
    for shift in (2, -2):
        x = (torch.randn(4, 8) + shift).requires_grad_()
        out = f(x)
        out.square().sum().backward()
        results.append((out, x.grad))
    return results


@conformance
def test_while_loop(compile):
    """A fixed-point iteration in torch.while_loop, with a tensor and an integer counter."""
    w = torch.randn(8, 8)

    def f(x, limit):
        _, y = torch.while_loop(lambda i, x: i < limit, lambda i, x: (i + 1, F.gelu(x @ w)), (limit * 0, x))
        n, z = torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x.softmax(-1) + n), (0, x))
        return y, z * n

    f, x = compile(f, fullgraph=True), torch.randn(2, 8)
    return f(x, torch.tensor(3)), f(x, torch.tensor(1))


@broken_in_torch_2_11("Dynamo refuses a loop that writes")
@conformance
def test_loop_condition_updates_captured_state(compile):
    """Writes by a loop condition to a tensor updated before the loop reach the caller."""

    def f(probes):
        probes.mul_(2)

        def unfinished(n):
            probes.add_(5)
            return n < 3

        return torch.while_loop(unfinished, lambda n: (n + 1,), (torch.tensor(0),)), probes.clone()

    run, probes = compile(f), ramp(2)
    with torch.no_grad():
        return run(probes), run(probes), probes


@conformance
def test_nested_compile_region(compile):
    """A block compiled once and called twice saves different tensors on each call."""
    block = torch.compiler.nested_compile_region(lambda x: F.silu(x).sin())
    x = torch.randn(3, 4, requires_grad=True)
    out = compile(lambda x: block(block(x)), fullgraph=True)(x)
    out.square().sum().backward()
    return out, x.grad


@conformance
def test_flex_attention(compile):
    """flex_attention with a captured bias and a causal block mask; the CPU has no backward for it."""
    q, k, v = (torch.randn(1, 2, 16, 8) for _ in range(3))
    slopes = torch.tensor([0.5, 0.25])
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, device="cpu")

    def f(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask) * 2

    return compile(f, fullgraph=True)(q, k, v)


@conformance
def test_func_transforms(compile):
    """Per-sample gradients by vmap(grad), and a forward-mode product, inside the compiled function."""
    model = mlp()
    params = {name: p.detach() for name, p in model.named_parameters()}

    def loss(params, x):
        return torch.func.functional_call(model, params, (x,)).square().mean()

    def f(params, xs):
        grads = torch.func.vmap(torch.func.grad(loss), (None, 0))(params, xs)
        return grads, torch.func.jvp(lambda x: (x.sin() * 2 + xs).tanh(), (xs,), (torch.ones_like(xs),))

    return compile(f, fullgraph=True)(params, torch.randn(3, 8))


@conformance
def test_vmap_over_scalars_with_python_numbers(compile):
    """Vmap converts each number with `_to_copy`, whose operand is then no tensor."""

    def f(x, n):
        return torch.vmap(lambda s, m: (s * 2 + 0.1, m * 300 + True, m / 0.3))(x, n)

    return compile(f, fullgraph=True)(torch.randn(5), torch.arange(5, dtype=torch.int16))


@conformance
def test_wrapper_subclass(compile):
    """A wrapper tensor subclass is trained through and updated in place."""

    def f(x, total):
        y = F.gelu(x @ x.t())
        total.add_(y.detach())
        return y

    x = TwoTensor(torch.randn(3, 4), torch.randn(3, 4)).requires_grad_()
    total = TwoTensor(torch.zeros(3, 3), torch.ones(3, 3))
    out = compile(f, fullgraph=True)(x, total)
    out.sum().backward()
    return [(t.a.detach(), t.b.detach()) for t in (out, x.grad, total)]


@conformance
def test_jagged_nested_tensor(compile):
    values, layer = torch.randn(5, 3, requires_grad=True), torch.nn.Linear(3, 2)
    ragged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 5]))
    result = compile(lambda x: layer(x).relu_())(ragged).values()
    return result.clone(), torch.autograd.grad(result.sum(), values)


@runs_uncompiled("batched or sparse gradients")
def test_vectorised_jacobian(compile):
    return torch.autograd.functional.jacobian(compile(lambda x: x.sin() * x.sum()), ramp(3), vectorize=True)
