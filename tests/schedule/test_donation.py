"""Backward writes over what forward saved, but only if nobody can tell."""

import pytest
import torch

from tests.support import Compiler, assert_same
from tests.support.plans import allocations


@pytest.fixture
def x():
    return torch.randn(256, 256, requires_grad=True)


def gradient(result, x, **options):
    return torch.autograd.grad(result.sum(), x, **options)


def test_backward_allocates_no_gradient_that_fits_where_a_saved_tensor_was(x):
    f = Compiler(target="c", strict=True)(lambda x: (x + 1).sin())
    assert_same(gradient((x + 1).sin(), x), gradient(f(x), x))
    result, tangent = f(x), torch.ones_like(x)
    assert x.nbytes not in allocations(lambda: torch.autograd.grad(result, x, tangent))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_retained_graph_keeps_what_it_saved(dynamic, x, compile):
    f, expected = compile(lambda x: (x + 1).sin(), dynamic=dynamic), gradient((x + 1).sin(), x)
    gradient(f(x), x)
    result = f(x)
    for retains in (True, True, False):
        assert_same(expected, gradient(result, x, retain_graph=retains))


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda t: t, lambda t: t),
        (lambda t: t[...], lambda t: t[...]),
        (lambda t: t.detach().numpy().copy(), torch.from_numpy),
    ],
    ids=["itself", "a view", "NumPy"],
)
def test_what_a_hook_keeps_is_left_alone(pack, unpack, x, compile):
    f, kept = compile(lambda x: (x + 1).sin()), []
    gradient(f(x), x)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(pack(t)) or len(kept) - 1, lambda n: unpack(kept[n])
    ):
        result = f(x)
    before = [torch.as_tensor(each).clone() for each in kept]
    gradient(result, x)
    assert kept and all(map(torch.equal, before, map(torch.as_tensor, kept)))
