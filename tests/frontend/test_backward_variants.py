"""However many patterns of unused results occur, backward is compiled a bounded number of times."""

import itertools

import pytest
import torch

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.frontend.capture import lazy_backward

from ..conformance.test_unused_results import (
    infinite_derivatives,
    pieces_of_one_tensor,
    updated_input,
)
from ..support import assert_matches_eager, conformance, ramp


def gradients_of_subsets(results, inputs):
    results = [each for each in results if each is not None and each.requires_grad]
    subsets = (chosen for count in range(len(results)) for chosen in itertools.combinations(results, count + 1))
    losses = (sum(each.cos().sum() for each in chosen) for chosen in subsets)
    found = (torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True) for loss in losses)
    return [[each if each is None else each.contiguous().clone() for each in gradients] for gradients in found]


def heads_on_a_trunk(a, b):
    trunk = (a.t() @ b).tanh()
    return trunk.sum(0), (trunk.t() * 0).sqrt(), trunk[1:].exp(), b.sum()


@pytest.mark.parametrize(
    ("fn", "dynamic"),
    [(infinite_derivatives, True), (pieces_of_one_tensor, False), (updated_input, False), (heads_on_a_trunk, False)],
)
def test_the_masked_graph_serves_every_subset(fn, dynamic, target, monkeypatch):
    monkeypatch.setattr(lazy_backward, "MOST_PRUNED", 0)

    def case(compile):
        inputs = [(ramp(4, 6) / 9).requires_grad_() for _ in range(2)]
        return gradients_of_subsets(compile(fn, dynamic=dynamic)(*inputs), inputs)

    with recording() as compilations:
        assert_matches_eager(case, target=target)
    assert [each.aot_graph.kind for each in compilations] == ["forward", "backward", "backward"]


def test_compilations_are_bounded(target, monkeypatch):
    monkeypatch.setattr(lazy_backward, "MOST_PRUNED", 2)

    def case(compile):
        x, *weights = ((ramp(3) / n).requires_grad_() for n in range(3, 7))
        return gradients_of_subsets(compile(lambda: [(x * w).tanh() for w in weights])(), [x, *weights])

    with recording() as compilations:
        assert_matches_eager(case, target=target)
    assert sum(each.aot_graph.kind == "backward" for each in compilations) == 4  # Two pruned, the masked and the whole.


@torch.library.custom_op("mutsafe_tests::doubled_like", mutates_args=())
def doubled_like(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled_like.register_fake(torch.empty_like)
doubled_like.register_autograd(lambda ctx, grad: doubled_like(grad))


@conformance
def test_an_operator_that_is_only_named_like_a_factory_passes_gradients_on(compile):
    x = ramp(3).requires_grad_()
    used, _ = compile(lambda x: (doubled_like(x), x.sin()))(x)
    return torch.autograd.grad(used.sum(), x)
