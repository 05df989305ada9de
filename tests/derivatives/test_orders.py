"""A caller differentiates a compiled function's gradient. `conformance` runs each case under `strict`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import functional, grad
from torch.utils.checkpoint import checkpoint

from mutsafe_backend.diagnostics.record import recording
from tests.support import assert_matches_eager, conformance
from tests.support.plans import kernels

from .orders import derivatives, leaf


def with_hook(x):
    x.register_hook(lambda gradient: gradient * 2)
    return x


FUNCTIONS = {
    "linear": lambda a, b: 2 * a + b,
    "a quotient that hides its operands": lambda a, b: a.detach() / b.exp(),
    "an update of an input": lambda a, b: a.mul_(2).add_(b).sin(),
    "dropout": lambda a, b: F.dropout(a.tanh(), 0.5) * b,
    "a checkpoint": lambda a, b: checkpoint(lambda a: F.dropout(a.tanh(), 0.5).sin(), a, use_reentrant=False) * b,
    "a formula of its own in grad mode": lambda a, b: F.silu(a @ b),
    "linalg.svdvals": lambda a, b: torch.linalg.svdvals(a + b),
    "linalg.solve, with its check": lambda a, b: torch.linalg.solve((a + b).sin() + 3 * torch.eye(3), b),
    "linalg.det": lambda a, b: (a + b).det(),
    "a hook": lambda a, b: with_hook(a.sin()).exp() * b,
    "a scattered product": lambda a, b: a.scatter_reduce(0, torch.zeros(3, 3, dtype=torch.int64), b, "prod"),
    "a cond that gets no gradient": lambda a, b: (
        a.sin() * b * torch.cond(b.sum() > 0, torch.sin, torch.cos, (a.detach(),))
    ),
    "pooling": lambda a, b: F.max_pool2d((a + b)[None], 2).exp(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_second_derivative_once_the_inputs_are_gone(name, target):
    def case(compile):
        a, b = leaf(3, 3), leaf(3, 3)
        return derivatives(compile(FUNCTIONS[name])(a * 1, b * 1), [a, b]), torch.rand(1)

    assert_matches_eager(case, target=target)


def test_each_order_runs_on_kernels_and_is_compiled_once(compile):
    x, compiled = leaf(4), compile(torch.sin)
    for is_first_round in (True, False):
        y = compiled(x)
        for expected in (x.cos(), -x.sin(), -x.cos(), x.sin()):
            with recording() as compilations:
                (y,) = grad(y.sum(), x, create_graph=True)
            torch.testing.assert_close(y, expected)
            assert bool(kernels(compilations)) == is_first_round


@conformance
def test_hessians(compile):
    f, x = compile(lambda x: (x.exp() * x.sum()).sum()), torch.randn(3)
    return functional.hessian(f, x), functional.hvp(f, x, x + 1)


@conformance
def test_a_loss_that_is_partly_compiled(compile):
    x = leaf(3)
    return derivatives(compile(torch.exp)(x) + x**3, [x])


@conformance
def test_results_that_get_no_gradient(compile):
    a, b = leaf(3), torch.zeros(3, requires_grad=True)
    return derivatives(compile(lambda a, b: (a.exp(), b.sqrt()))(a, b)[0], [a, b])


@conformance
def test_a_graph_that_turns_gradients_on_itself(compile):
    x = leaf(3)
    inner = x * 2
    with torch.no_grad():
        y = compile(torch.enable_grad()(lambda x: x.exp()))(inner)
    return derivatives(y, [x])


@conformance
def test_running_statistics_are_updated_once(compile):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d(2))
    x = leaf(3, 2, 6, 6, dtype=torch.float64)
    return derivatives(compile(model.double())(x * 1), [x, *model.parameters()]), dict(model.state_dict())


def test_autocast_has_ended_by_then(target, device):
    def case(compile):
        x, w = leaf(4, 4), leaf(4, 4)
        with torch.autocast(device, torch.bfloat16):
            y = compile(lambda x, w: (x @ w).tanh())(x * 0.5, w * 0.5)
        return derivatives(y, [x, w])

    assert_matches_eager(case, target=target, tolerance=0.1)


def test_one_gradient_serves_every_size(compile):
    def f(x):
        return (x.flatten().tanh() * x.mean()).view_as(x)

    compiled = compile(f, dynamic=True)
    for number, shape in enumerate([(3, 4), (5, 2)]):
        x = leaf(*shape)
        with recording() as compilations:
            torch.testing.assert_close(derivatives(compiled(x * 1), [x]), derivatives(f(x), [x]))
        assert bool(kernels(compilations)) == (number == 0)


@conformance
def test_a_formula_that_takes_no_symbolic_sizes(compile):
    compiled = compile(lambda x: F.batch_norm(x, None, None, training=True), dynamic=True)
    return [
        derivatives(compiled(x * 1), [x]) for x in (leaf(4, 3, dtype=torch.float64), leaf(5, 3, dtype=torch.float64))
    ]


@conformance
def test_an_idle_slice_that_only_the_symbolic_trace_has(compile):
    x = leaf(4, 6)
    return derivatives(compile(lambda x: x.add_(1)[:, ::2].amax(1), dynamic=True)(x * 1), [x])


@conformance
def test_python_floats_that_change(compile):
    compiled, x = compile(lambda x, scale, shift: (x * scale).sin() + shift), leaf(3)
    return [derivatives(compiled(x * 1, each, -each), [x], order=3) for each in (0.5, 0.7, 0.9)]


@conformance
def test_an_offset_that_was_once_equal_to_a_size(compile):
    def f(y, z, index):
        z[1::2].abs_()
        y[:, index] = z[:, 1:3].sin()
        return y.diagonal(1).exp()

    compiled, x, found = compile(f, dynamic=True), leaf(60), []
    for start in (1, 29):
        y, z = ((x * 1)[each : each + 25].view(5, 5)[:, 1:-1] for each in (start, 0))
        found.append(derivatives(compiled(y, z, torch.tensor([2, 0])), [x]))
    return found


class ScaledExp(torch.autograd.Function):
    """Its backward is not its forward's derivative, and reads an input to which it sends no gradient."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(y := x.exp(), scale)
        return y

    @staticmethod
    def backward(ctx, gradient):
        y, scale = ctx.saved_tensors
        return gradient * y * scale, None


@conformance
def test_an_autograd_function(compile):
    x, scale = leaf(3), leaf(3)
    return derivatives(compile(lambda x, scale: ScaledExp.apply(x.sin(), scale))(x, scale * 1), [x, scale])
