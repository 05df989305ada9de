"""Symbolic sizes, and sizes that depend on data."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import conformance
from tests.support.training import mlp, state, train


@conformance
def test_slices_clamp_at_every_size(compile):
    """Backward relies on nothing about sizes that forward did not guard."""
    f, results = compile(lambda x: x[:, :6].sin()[-3:], dynamic=True), []
    for shape in ((9, 8), (3, 6), (4, 12), (2, 4)):
        x = torch.randn(shape, requires_grad=True)
        out = f(x)
        out.sum().backward()
        results.append((out, x.grad))
    return results


@conformance
def test_mark_dynamic(compile):
    """One graph serves three batch sizes, with size arithmetic and a mutated input."""
    model, results = mlp(), []

    def f(x, seen):
        n = x.shape[0]
        seen[: n // 2] += 1
        h = torch.cat([model(x), x[1:]]).reshape(-1, 4) / n**0.5
        return h + torch.arange(h.shape[0])[:, None] / n, n * 2

    f = compile(f, fullgraph=True)
    for n in (6, 9, 12):
        x, seen = torch.randn(n, 8, requires_grad=True), torch.zeros(n)
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(seen, 0)
        out, size = f(x, seen)
        out.square().mean().backward()
        results.append((out, size, seen, x.grad))
    return results


@conformance
def test_data_dependent_shapes(compile):
    """nonzero and a boolean mask select a varying number of rows, once none, in training."""
    model, results = mlp(), []

    def f(x, keep):
        return model(x[keep]).log_softmax(-1), x.index_select(0, keep.nonzero()[:, 0]).sin().sum()

    f = compile(f, fullgraph=True)
    for count in (4, 1, 0):
        x = torch.randn(6, 8, requires_grad=True)
        rows, total = f(x, torch.arange(6) < count)
        (rows.square().sum() + total).backward()
        results.append((rows, total, x.grad))
    return results, state(model)


@conformance
def test_item_and_runtime_check(compile):
    """.item() and .tolist() give sizes and scales, and a failed torch._check raises."""

    def f(x, sizes, scale):
        a, b = sizes.tolist()
        torch._check(a <= 4)
        left, right = x.split([a, b])
        return left.sin().sum(0) * scale.item() + right.cos().sum(0)

    f, x = compile(f, fullgraph=True), torch.randn(6, 3, requires_grad=True)
    outs = [f(x, torch.tensor([a, 6 - a]), torch.tensor(a / 3)) for a in (2, 4)]
    sum(outs).sum().backward()
    try:
        f(x, torch.tensor([5, 1]), torch.tensor(1.0))
    except RuntimeError:
        return outs, x.grad, "raised"
    return outs, x.grad, "did not raise"


@conformance
def test_moe_index_add(compile):
    """Top-2 routing gathers each expert's tokens and adds the results back with index_add_."""
    model = nn.ModuleList([nn.Linear(8, 3), *(nn.Linear(8, 8) for _ in range(3))])
    load = torch.zeros(3)

    def f(x):
        weights, chosen = model[0](x).softmax(-1).topk(2)
        load.scatter_add_(0, chosen.flatten(), torch.ones(chosen.numel()))
        out = torch.zeros_like(x)
        for number, expert in enumerate(model[1:]):
            token, slot = torch.where(chosen == number)
            out.index_add_(0, token, F.silu(expert(x[token])) * weights[token, slot, None])
        return out.square().mean()

    f = compile(f, fullgraph=True)
    return train(model, torch.optim.SGD(model.parameters(), lr=0.5), lambda: f(torch.randn(10, 8))), load


@conformance
def test_base_and_its_view_live_across_a_graph_break(compile):
    def f(x):
        base = x * 2
        view = base[::2]
        torch._dynamo.graph_break()
        return base.chunk(2, 1)[1] * 3, view

    return compile(f, dynamic=True)(torch.randn(7, 5, requires_grad=True))


@conformance
def test_fresh_result_does_not_inherit_a_later_inputs_offset(compile):
    def f(x):
        x.unfold(0, 2, 2).unbind(0)[1].zero_()
        return x + 1

    g, buffer = compile(f, dynamic=True), torch.randn(40)
    return g(torch.randn(4, 4)), g(buffer[20:36].view(4, 4)), buffer
