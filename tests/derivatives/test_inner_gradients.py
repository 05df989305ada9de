"""A compiled function takes a gradient itself."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from tests.support import conformance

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


def test_other_backends_keep_their_graph_break(compile):
    def f(x):
        return slope(x.sin(), x) * 2

    graphs = []
    compile(f, fullgraph=True)(leaf(3))
    torch.compile(f, backend=lambda graph, inputs: graphs.append(graph) or graph)(leaf(3))
    assert graphs and not any(node.target is grad for graph in graphs for node in graph.graph.nodes)
