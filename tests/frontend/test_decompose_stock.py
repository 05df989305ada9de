"""Stock decompositions give eager's results, and are used only where they pay."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mutsafe_backend.errors import warn
from mutsafe_backend.frontend.decompose import driver
from mutsafe_backend.frontend.decompose.stock import STOCK
from tests.support import assert_matches_eager, assert_same
from tests.support.graphs import assert_values_are_truthful, calls, operators, traced

aten = torch.ops.aten
decompose = partial(driver.decompose, strict=False, warn=warn)


def all_but_stock(node):
    return node.target not in STOCK


DIFFERENTIABLE = {
    "celu": lambda x, y: F.celu(x, 0.5),
    "elu": lambda x, y: F.elu(x, 0.5),
    "glu": lambda x, y: F.glu(x),
    "hardsigmoid": lambda x, y: F.hardsigmoid(x * 4),
    "leaky_relu": lambda x, y: F.leaky_relu(x, 0.2),
    "logsigmoid": lambda x, y: F.logsigmoid(x),
    "logit": lambda x, y: x.logit(0.1),
    "mish": lambda x, y: F.mish(x),
    "prelu": lambda x, y: F.prelu(x, y[0]),
    "safe_softmax": lambda x, y: aten._safe_softmax(x, 1),
    "softplus": lambda x, y: F.softplus(x, 2, 1),
    "threshold": lambda x, y: F.threshold(x, 0.1, 5),
    "bce_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    "huber_loss": lambda x, y: F.huber_loss(x, y, delta=0.7),
    "mse_loss": lambda x, y: F.mse_loss(x, y, reduction="none"),
    "smooth_l1_loss": lambda x, y: F.smooth_l1_loss(x, y, beta=0.5),
    "lerp": lambda x, y: x.lerp(y, 0.7),
    "logaddexp": lambda x, y: x.logaddexp(y),
    "xlogy": lambda x, y: x.xlogy(y.abs()),
    "logsumexp": lambda x, y: x.logsumexp(1),
    "std_mean": lambda x, y: sum(torch.std_mean(x, 1)),
    "weight_norm": lambda x, y: torch._weight_norm(x.contiguous(), y[:, :1].contiguous()),
    "diag_embed": lambda x, y: x.diag_embed(),
    "pixel_shuffle": lambda x, y: F.pixel_shuffle(x[..., None], 2),
    "repeat": lambda x, y: x.repeat(2, 1, 3),
    "rot90": lambda x, y: x.rot90(),
    "tril": lambda x, y: x.tril(1) - y.triu(),
    "view_copies": lambda x, y: torch.t_copy(x) + torch.select_copy(y, 1, 0) + torch.slice_copy(y, 1, 2, 3).t(),
}


def with_gradient(fn):
    def both(x, y):
        out = fn(x, y)
        return out.detach(), torch.autograd.grad(out, x, out.detach().cos())[0].detach()

    return both


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_forward_and_backward_match_eager(name, layout):
    x, y = torch.randn(4, 6) if layout == "contiguous" else torch.randn(6, 4).t(), torch.randn(4, 6)
    module = traced(with_gradient(DIFFERENTIABLE[name]), x.requires_grad_(), y)
    decomposed = decompose(module, {}, fuses=all_but_stock)
    assert set(operators(module)) & set(STOCK)
    assert not set(operators(decomposed)) & set(STOCK)
    for got, wanted in zip(decomposed(x.detach(), y), module(x.detach(), y)):
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("name", ["elu", "leaky_relu", "logsumexp", "mish", "smooth_l1_loss", "softplus", "tril"])
def test_infinities_and_nan_match_eager(name):
    x, y = torch.randn(4, 6), torch.randn(4, 6)
    x[0, 0], x[1, 1], x[2], x[3, :2] = torch.nan, torch.inf, -torch.inf, torch.tensor([200.0, -200.0])
    module = traced(with_gradient(DIFFERENTIABLE[name]), x.clone().requires_grad_(), y)
    assert_same(module(x, y), decompose(module, {}, fuses=all_but_stock)(x, y))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.channel_shuffle(x, 1),
        lambda x: F.pixel_shuffle(x, 1),
        lambda x: x.repeat(1, 1, 1, 1),
        lambda x: x.rot90(0),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: x.tril(),
    ],
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_results_are_new_tensors_in_the_traced_layout(fn, memory_format):
    x = torch.randn(2, 4, 3, 3).to(memory_format=memory_format)
    module = traced(lambda x: (y := fn(x), y[1:].transpose(1, 2)), x)
    decomposed = decompose(module, {}, fuses=all_but_stock)
    assert not set(operators(decomposed)) & set(STOCK)
    assert_values_are_truthful(decomposed, x)
    for got, node in zip(decomposed(x), module.graph.output_node().args[0]):
        assert got.stride() == node.meta["val"].stride()
        assert got.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()
    torch.testing.assert_close(decomposed(x), module(x))


def test_operator_that_fuses_is_kept():
    module = traced(F.mish, torch.randn(4))
    assert operators(decompose(module, {}, fuses=lambda node: True)) == [aten.mish.default]


def test_operator_is_kept_if_one_piece_would_not_fuse():
    module = traced(lambda x: F.mish(F.mish(x)), torch.randn(4))
    decomposed = decompose(module, {}, fuses=lambda node: all_but_stock(node) and node.target != aten.tanh.default)
    assert operators(decomposed) == [aten.mish.default] * 2


def test_no_guard_is_added():
    module = traced(lambda x: (F.elu(x), x.logsumexp(0), x.tril(), x.roll(5, 0)), torch.randn(7, 3), dynamic=True)
    shape_env = calls(module)[0].meta["val"].fake_mode.shape_env
    guards = list(shape_env.guards)
    decomposed = decompose(module, {}, fuses=all_but_stock)
    assert shape_env.guards == guards
    assert aten.elu.default not in operators(decomposed)
    for shape in (7, 3), (2, 9), (5, 5):
        x = torch.randn(shape)
        assert_same(module(x), decomposed(x))


def test_decomposition_that_needs_a_guard_is_refused(monkeypatch):
    monkeypatch.setitem(STOCK, aten.mish.default, lambda x: x * F.softplus(x).tanh() if x.size(0) > 4 else x * 0)
    module = traced(F.mish, torch.randn(7), dynamic=True)
    assert operators(decompose(module, {}, fuses=all_but_stock)) == [aten.mish.default]
    assert not calls(module)[0].meta["val"].fake_mode.shape_env.guards


def test_none_is_random_or_mutable():
    assert not [op for op in STOCK if torch.Tag.nondeterministic_seeded in op.tags or op._schema.is_mutable]


@pytest.mark.parametrize("dynamic", [False, True])
def test_all_of_them_train_through_the_backend(target, dynamic):
    def case(compile):
        x, y = torch.randn(4, 6, requires_grad=True), torch.randn(4, 6)
        functions = list(DIFFERENTIABLE.values())[:: 3 if dynamic else 1]  # Symbolic tracing is slow.
        outs = compile(lambda x, y: [fn(x, y) for fn in functions], fullgraph=True, dynamic=dynamic)(x, y)
        return outs, torch.autograd.grad(outs, x, [out.detach().cos() for out in outs])

    assert_matches_eager(case, target=target)
