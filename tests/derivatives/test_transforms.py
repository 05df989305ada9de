"""Forward mode and batched gradients."""

import torch
from torch.autograd import forward_ad, functional, grad

from tests.support import conformance, runs_uncompiled

from .orders import derivatives, leaf


def f(x):
    return x.sin() * x.sum()


def parts(dual):
    return tuple(forward_ad.unpack_dual(dual))


def dual(*shape):
    return forward_ad.make_dual(torch.randn(shape), torch.randn(shape))


@runs_uncompiled("an input is a dual tensor")
def test_a_dual_input_after_a_plain_call(compile):
    compiled = compile(f)
    compiled(torch.ones(4))
    with forward_ad.dual_level():
        return parts(compiled(dual(4)))


@runs_uncompiled("makes or unpacks a dual tensor")
def test_a_dual_result(compile):
    with forward_ad.dual_level():
        return parts(compile(lambda x, tangent: forward_ad.make_dual(x, tangent).sin())(torch.randn(4), torch.randn(4)))


@runs_uncompiled("makes or unpacks a dual tensor")
def test_a_function_that_looks_for_a_tangent(compile):
    compiled = compile(lambda x: x * 2 if parts(x.sin())[1] is None else x * 3)
    plain = compiled(torch.ones(4))
    with forward_ad.dual_level():
        return plain, compiled(torch.ones(4)), parts(compiled(dual(4)))


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 1


def test_an_autograd_function_keeps_its_jvp_after_a_plain_call(compile, recwarn):
    compiled = compile(lambda x: Round.apply(x) * 2, options={"strict": False})
    compiled(torch.ones(4))
    with forward_ad.dual_level():
        x = dual(4)
        torch.testing.assert_close(parts(compiled(x))[1], 2 * parts(x)[1])


@runs_uncompiled("gets dual gradients")
def test_a_dual_gradient(compile):
    x = leaf(4)
    y = compile(f)(x)
    with forward_ad.dual_level():
        return [parts(grad(y, x, dual(4), retain_graph=True, create_graph=each)[0]) for each in (False, True)]


@runs_uncompiled("batched or sparse gradients")
def test_vmap_over_grad(compile):
    x = leaf(2, 3)
    y = compile(lambda x: f(x.flatten()).view(3, 2))(x)
    return torch.vmap(lambda row: grad(y, x, row, retain_graph=True)[0])(torch.randn(4, 2, 3).mT).contiguous()


@conformance
def test_batched_gradients_are_differentiated(compile):
    x, compiled = leaf(3), compile(f)
    y = compiled(x)
    mapped = torch.vmap(lambda row: grad(y, x, row, create_graph=True)[0])(torch.eye(3))
    jacobian = functional.jacobian(compiled, x, create_graph=True, vectorize=True)
    return derivatives(mapped, [x], order=1), derivatives(jacobian, [x], order=1)


@conformance
def test_an_inner_gradient_by_torch_func_is_differentiated(compile):
    x = leaf(3)
    return derivatives(compile(torch.func.grad(lambda x: f(x).sum()), fullgraph=True)(x), [x])
