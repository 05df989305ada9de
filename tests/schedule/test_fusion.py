"""How many kernels common blocks take."""

import pytest
import torch
import torch.nn.functional as F

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Invoke
from tests.support import assert_same
from tests.support.plans import kernels, library_calls, steps


def norm_gelu_softmax(x, residual, weight):
    return F.gelu(F.layer_norm(x + residual, weight.shape, weight, weight * 2)).softmax(-1)


def rms_norm(x, residual, weight):
    return F.rms_norm(x + residual, weight.shape, weight)


def several_reductions_of_a_row(x, residual, weight):
    return (x - x.amax(-1, keepdim=True)) / x.std(-1, keepdim=True) + (residual * weight).mean(-1, keepdim=True)


def rotation(x, residual, weight):
    first, second = x.chunk(2, -1)
    return residual * weight + torch.cat([-second, first], -1) * weight.flip(0)


def train(function, rows, width):
    torch.manual_seed(0)
    inputs = [torch.randn(sizes, requires_grad=True) for sizes in ((rows, width), (rows, width), (width,))]
    result = function(*inputs)
    return result, torch.autograd.grad(result, inputs, torch.randn_like(result))


@pytest.mark.parametrize("rows", [6, 300])
@pytest.mark.parametrize("block", [norm_gelu_softmax, rms_norm, several_reductions_of_a_row, rotation])
def test_one_kernel_forward_and_at_most_three_backward(block, rows, compile):
    with recording() as compilations:
        assert_same(train(block, rows, 96), train(compile(block), rows, 96))
    assert not library_calls(compilations)
    if block is not rotation:  # That one saves its small flipped operand, which takes a loop of another size.
        assert len(kernels(compilations, "forward")) == 1
    assert 1 <= len(kernels(compilations, "backward")) <= 3


def test_one_dynamic_compilation_serves_every_size(compile):
    compiled = compile(norm_gelu_softmax, dynamic=True)
    with recording() as compilations:
        for rows, width in ((70, 24), (3, 2), (5, 1031), (513, 40)):
            assert_same(train(norm_gelu_softmax, rows, width), train(compiled, rows, width))
    assert [compilation.aot_graph.kind for compilation in compilations] == ["forward", "backward"]
    assert len(kernels(compilations, "forward")) == 1


def test_a_bias_is_added_by_the_kernel_that_reads_the_product(compile, target, device):
    def f(x, weight, bias):
        hidden = F.gelu(F.linear(x, weight, bias))
        return F.linear(hidden, weight, bias)

    inputs = torch.randn(40, 48), torch.randn(48, 48), torch.randn(48)
    with recording() as compilations:
        assert_same(f(*inputs), compile(f)(*inputs))
    assert len(kernels(compilations)) == 1
    if target != "triton" and device == "cpu":
        assert [step.call.function for step in steps(compilations) if isinstance(step, Invoke)] == [
            "aten.mm.default",
            "aten.addmm.default",
        ]
