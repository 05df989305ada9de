"""A compiled function takes a gradient itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from tests.support import conformance, runs_uncompiled
from tests.support.differential import changed_after_torch_2_14

from .orders import derivatives, leaf
from .test_orders import ScaledExp


def slope(y, x):
    return grad(y.sum(), x, create_graph=True)[0]


@conformance
def test_a_residual_is_one_graph(compile):
    network, x = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Dropout(0.3), nn.Linear(4, 1, bias=False)), leaf(5, 1)
    compile(lambda x: slope(slope(network(x), x), x).square().mean(), fullgraph=True)(x).backward()
    return [parameter.grad for parameter in network.parameters()], torch.rand(1)


@conformance
def test_a_gradient_by_an_intermediate_to_the_third_order(compile):
    def force(position):
        distance = position.diff()
        return slope(F.softplus(distance), distance)

    position = leaf(4)
    return derivatives(compile(force, fullgraph=True)(position * 1), [position])


@conformance
def test_later_inputs_have_a_common_history_or_a_hook(compile):
    compiled, x = compile(lambda x, y: slope((x * y).sin(), x.float())), leaf(3)
    found = [derivatives(compiled(x, y), [x], order=1) for y in (leaf(3), x * 2)]
    x.register_hook(lambda gradient: gradient * 2)
    return found, derivatives(compiled(x, leaf(3)), [x], order=1)


@conformance
def test_a_hook_that_the_function_sets(compile):
    def f(x):
        x.register_hook(lambda gradient: gradient * 2)
        return slope(x.sin(), x)

    return compile(f)(leaf(3))


@conformance
def test_through_an_autograd_function(compile):
    x, scale = leaf(3), leaf(3)
    return derivatives(compile(lambda x, scale: slope(ScaledExp.apply(x, scale), x) * 2)(x, scale), [x, scale], order=1)


@conformance
def test_a_root_from_outside_that_is_read_by_nothing_else(compile):
    x = leaf(3)
    outside = [x.cos().sum()]
    compiled = compile(lambda: grad(outputs=[outside[0], x.exp().sum()], inputs=x, create_graph=True)[0] * 2)
    return derivatives(compiled(), [x], order=1)


@conformance
def test_an_input_that_retains_its_gradient(compile):
    compiled, x, retaining = compile(lambda x: slope(x.sin(), x)), leaf(3), leaf(3) * 2
    retaining.retain_grad()
    return compiled(x * 2), compiled(retaining), retaining.grad


@conformance
def test_a_gradient_by_an_iterator_of_parameters(compile):
    network = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    compiled = compile(lambda x: grad(network(x).sum(), network.parameters(), create_graph=True)[0], fullgraph=True)
    return derivatives(compiled(torch.randn(3, 2)), [*network.parameters()], order=1)


@conformance
def test_forces_by_an_intermediate_in_evaluation(compile):
    def energy_and_forces(position, charge):
        distance = position.diff()
        energy = (charge * distance).sin().sum()
        return energy, grad(energy, distance)[0]

    return compile(energy_and_forces, fullgraph=True)(leaf(4), leaf(3) * 2)


@changed_after_torch_2_14("Dynamo skips the frame itself")
@runs_uncompiled("a gradient is taken by one of its intermediates")
def test_a_gradient_by_an_intermediate_that_cannot_be_traced(compile):
    def f(x):
        hidden = x.sin()
        return slope(ScaledExp.apply(hidden, x), hidden)

    x = leaf(3)
    return derivatives(compile(f)(x), [x], order=1)


def test_a_gradient_through_two_results_of_an_earlier_graph_raises(compile):
    def f(x, uses_both):
        hidden = x.sin()
        y = hidden.exp()
        torch._dynamo.graph_break()
        return slope(hidden * (y if uses_both else hidden), hidden)

    x = leaf(3)
    torch.testing.assert_close(compile(f)(x, False), f(x, False))
    with pytest.raises(RuntimeError, match=r"add one right after .*x\.sin"):
        compile(f)(x, True)


def test_other_backends_keep_their_graph_break(compile):
    def f(x):
        return slope(x.sin(), x) * 2

    graphs = []
    compile(f, fullgraph=True)(leaf(3))
    torch.compile(f, backend=lambda graph, inputs: graphs.append(graph) or graph)(leaf(3))
    assert graphs and not any(node.target is grad for graph in graphs for node in graph.graph.nodes)
