"""The zeros that are a ReLU's second derivative are not multiplied through the layers before it."""

import pytest
import torch
from torch import nn
from torch.autograd import grad

from mutsafe_backend.diagnostics.record import recording
from tests.support import broken_in_torch_2_11

from .orders import leaf

aten = torch.ops.aten


def critic():
    return nn.Sequential(nn.Conv2d(2, 4, 2), nn.LeakyReLU(), nn.Flatten(), nn.Linear(16, 3), nn.ReLU(), nn.Linear(3, 1))


def penalty(network, x):
    return grad(network(x).sum(), x, create_graph=True)[0].square().sum()


def gradients(loss, network):
    return grad(loss, [*network.parameters()], allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize(
    "dynamic",
    [False, pytest.param(True, marks=broken_in_torch_2_11("the second derivative of a convolution takes no symbols"))],
)
def test_no_convolution_is_spent_on_them(dynamic, compile):
    network, x = critic(), leaf(5, 2, 3, 3)
    with recording() as compilations:
        found = gradients(compile(penalty, dynamic=dynamic)(network, x), network)
    torch.testing.assert_close(found, gradients(penalty(network, x), network))
    assert not compilations[-1].aot_graph.module.graph.find_nodes(
        op="call_function", target=aten.convolution_backward.default
    )


def test_an_infinite_activation_spoils_the_gradients_that_it_spoils_in_eager(compile):
    network, x = critic(), torch.randn(5, 2, 3, 3)
    x[0, 0, 0, 0] = torch.inf
    expected, found = (gradients(penalty(each, x.requires_grad_()), network) for each in (network, compile(network)))
    assert expected[0].isnan().any() and not expected[1].isnan().any()
    for eager, ours in zip(expected, found):
        torch.testing.assert_close(
            ours, torch.full_like(eager, torch.nan) if eager.isnan().any() else eager, equal_nan=True
        )
