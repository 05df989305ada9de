"""What backward may read, and what the cut saves."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import partitioners
from torch.utils.checkpoint import checkpoint

from ..support import conformance, outcome, ramp


def saved_by(f, *arguments):
    """The storages that a call keeps for backward, by address, with their sizes."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    f(*arguments)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = f(*arguments)
    assert result.requires_grad
    return saved


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("cut", [lambda b: b, lambda b: b[:, ::2], lambda b: b[1:2].expand(4, 6), lambda b: b.t()[1:]])
def test_caller_may_overwrite_an_input_that_eager_did_not_save(compile, cut, dynamic):
    def gradient(wrap):
        buffer, weight = ramp(4, 6) / 7, ramp(3, 1, 1).requires_grad_()
        out = wrap(lambda w, x: (w + x.cos()).sin(), dynamic=dynamic)(weight, cut(buffer))
        buffer.add_(1)
        return torch.autograd.grad(out.sum(), weight)

    torch.testing.assert_close(gradient(compile), gradient(lambda f, **_: f))


@conformance
def test_caller_may_overwrite_a_result_that_eager_did_not_save(compile):
    def f(x, w):
        product = x @ w
        return product, (product + 1).sin()

    x, w = ramp(2, 3).sin().requires_grad_(), ramp(3, 3).cos().requires_grad_()
    product, out = compile(f)(x, w)
    product.mul_(5)
    (out.sum() + product.sum()).backward()
    return x.grad, w.grad


@conformance
def test_overwriting_what_eager_saved_raises(compile):
    def attempt(f, overwrite):
        x = ramp(4, 4)
        out = compile(f)(x, ramp(2, 4).requires_grad_())
        overwrite(x, out).add_(1)
        return outcome(out.sum().backward)

    return (
        attempt(lambda x, w: w @ x.t(), lambda x, out: x),
        attempt(lambda x, w: w * x.chunk(2)[1], lambda x, out: x),
        attempt(lambda x, w: (w @ x).softmax(0).view(-1), lambda x, out: out.detach()),
    )


@conformance
def test_buffer_that_both_passes_update(compile):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, history):
            ctx.history = history
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.history.add_(grad)
            return grad * 2, None

    def f(x, history):
        scaled = (x + history.cos()).sin()
        history.mul_(3)
        return Scale.apply(scaled, history)

    x, history = ramp(4).requires_grad_(), ramp(4) / 3
    out = compile(f)(x, history)
    between = history.clone()
    out.sum().backward()
    return out, between, history, x.grad


@conformance
def test_equal_results_of_a_norm_stay_separate(compile):
    x = ramp(2, 4).sin().requires_grad_()
    return compile(lambda x: (F.layer_norm(x, (4,)), F.layer_norm(x, (4,))))(x)


@conformance
def test_equal_numbers_of_different_types_stay_separate(compile):
    def f(w, counts):
        return w * ((counts + 1) // 2**62 + (counts + 1.0) / 7), w * (1 / (counts * 0.0) > 1 / (counts * -0.0))

    return compile(f)(ramp(3).requires_grad_(), ramp(3, dtype=torch.int64))


@conformance
def test_each_random_operator_runs_once_and_in_its_own_pass(compile):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            first, second = torch.rand(4), torch.rand(4)
            return grad * second + first

    def f(x):
        torch.rand(3)
        noise = torch.empty(4).uniform_() + torch.empty(4).uniform_() + torch.rand(4)
        return Noisy.apply(x * noise) + torch.randn_like(x) * x

    x = ramp(4).requires_grad_()
    out = compile(f)(x)
    between = torch.rand(2)
    out.sum().backward()
    return out, between, x.grad, torch.rand(2)


@conformance
def test_random_operators_under_a_checkpoint(compile):
    def block(x):
        torch.rand(3)
        return F.dropout(x.sin(), 0.5) * torch.rand(8) + torch.randn(8)

    x = ramp(8).requires_grad_()
    out = compile(lambda x: checkpoint(block, x, use_reentrant=False) * torch.rand(8))(x)
    out.sum().backward()
    return out, x.grad, torch.rand(2)


@conformance
def test_unused_draw_in_inference(compile):
    return compile(lambda x: (torch.rand_like(x), x + torch.rand(4))[1])(ramp(4)), torch.rand(2)


def test_an_input_that_eager_saves_is_not_copied(compile):
    x = ramp(8, 8).requires_grad_()
    assert saved_by(compile(lambda x: x.t().sin().cos() * 2), x) == {x.data_ptr(): x.nbytes}


def test_the_smaller_of_a_copy_and_a_later_value_is_saved(compile):
    small, large, weight = ramp(8), ramp(64, 8), ramp(64, 8).requires_grad_()
    copy = saved_by(compile(lambda w, x: w * x.expand(64, 8).cos()), weight, small)
    later = saved_by(compile(lambda w, x: w * x.cos().sum(0)), weight, large)
    assert list(copy.values()) == list(later.values()) == [small.nbytes]
    assert small.data_ptr() not in copy


def test_norms_and_activations_are_no_walls(compile):
    model, x = nn.Sequential(nn.LayerNorm(64), nn.GELU(), nn.Softmax(-1), nn.Tanh()), ramp(32, 64).requires_grad_()
    assert sum(saved_by(compile(lambda x: model(x).sum()), x).values()) < 1.2 * x.nbytes


def test_a_rule_is_enough_to_have_an_operator_recomputed(compile):
    """Torch does not list `index_select`. Its result is 64 times as large as the table."""
    table, rows = ramp(2, 64).requires_grad_(), ramp(128).long() % 2
    saved = saved_by(compile(lambda table: table.index_select(0, rows).sin().sum()), table)
    assert sum(saved.values()) <= table.nbytes + rows.nbytes


def test_other_backends_keep_torchs_operator_lists(compile, monkeypatch):
    stock, seen = partitioners.get_default_op_list, []
    classify = partitioners.classify_nodes
    monkeypatch.setattr(
        partitioners, "classify_nodes", lambda *args: seen.append(partitioners.get_default_op_list) or classify(*args)
    )
    compile(lambda x: x.softmax(0))(ramp(4).requires_grad_())
    assert seen == [stock]
