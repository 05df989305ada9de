"""Mistakes that Dynamo makes before it calls a backend: those that we cure, and the ways round the rest."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mutsafe_backend import audit

from ..support import assert_matches_eager, conformance, ramp, runs_uncompiled

HOOKS = {
    "register_forward_pre_hook": lambda module, inputs: inputs[0] * 2,
    "register_forward_hook": lambda module, inputs, output: output + 1,
    "register_full_backward_pre_hook": lambda module, gradients: (-gradients[0],),
    "register_full_backward_hook": lambda module, gradients, _: (gradients[0] * 3,),
}


@pytest.mark.parametrize("register", HOOKS)
def test_a_hook_added_after_the_first_call(register, target):
    def case(compile):
        layer, x = nn.Linear(3, 2), (ramp(4, 3) / 9).requires_grad_()
        compiled = compile(lambda x: layer(x).tanh())
        before = compiled(x)
        with getattr(layer, register)(HOOKS[register]):
            hooked = compiled(x)
            gradients = torch.autograd.grad(hooked.sum(), (x, layer.weight))
        return before, hooked, gradients, compiled(x)

    assert_matches_eager(case, target=target)


class Snap(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 1


@runs_uncompiled("Dynamo ignores the `jvp` of the autograd function Snap")
def test_forward_mode_uses_a_functions_own_rule(compile):
    return compile(lambda x, direction: torch.func.jvp(Snap.apply, (x,), (direction,)))(ramp(4) / 3, ramp(4))


@conformance
def test_forward_mode_without_such_a_function_is_compiled(compile):
    return compile(lambda x, direction: torch.func.jvp(torch.sin, (x,), (direction,)))(ramp(4) / 3, ramp(4))


class Offset(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result + 10 if func is torch.mul else result


def dynamic(tensor):
    torch._dynamo.mark_dynamic(tensor, tensor.ndim - 1)
    return tensor


def built_ragged(tokens, bounds):
    return F.layer_norm(torch.nested.nested_tensor_from_jagged(tokens, bounds), (4,)).values().sin()


def scatter_into(base, places, values, out):
    torch.scatter_add(base, 1, places, values, out=out)


def converted_before_a_write(array):
    converted = array.astype(numpy.float64)
    array += 1
    return converted


def written_through_an_older_view(x):
    base = x * 1
    flat = base.view(-1)
    base.transpose_(0, 1)
    return flat.add_(1) * 2


FAULTS = {
    "ragged": lambda: (built_ragged, ramp(9, 4).requires_grad_(), torch.tensor([0, 2, 7, 9])),
    "subclass": lambda: (lambda a: torch.mul(a, a), ramp(3).as_subclass(Offset)),
    "round": lambda: (lambda x: x / round(len(x), -1), dynamic(ramp(13))),
    "out": lambda: (scatter_into, *map(dynamic, (ramp(2, 3), torch.zeros(2, 3).long(), ramp(2, 3), ramp(2, 3)))),
    "astype": lambda: (converted_before_a_write, numpy.ones(3)),
    "transpose_": lambda: (written_through_an_older_view, ramp(3, 4).requires_grad_()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_audit_flags_what_dynamo_gets_wrong(fault):
    fn, *arguments = FAULTS[fault]()
    if audit(fn, backend="eager")(*arguments).ok or (fault == "subclass" and torch.__version__ < "2.12"):
        pytest.skip("this torch does not have the fault")
    assert "DIFFERS from eager" in repr(audit(fn)(*arguments))


def test_audit_tells_a_subclass_from_a_tensor():
    def unwrapping(x):
        return (x + 1).as_subclass(torch.Tensor if torch.compiler.is_compiling() else Offset)

    assert "eager has a torch.float32 Offset of shape [3]" in repr(audit(unwrapping)(ramp(3)))


@conformance
def test_ways_round(compile):
    def fn(x, places, out, tagged):
        out.copy_(torch.scatter_add(x, 0, places, x))
        return x / (round(len(x) / 10) * 10), torch.mul(tagged, tagged).as_subclass(Offset)

    compiled, results = compile(fn, dynamic=True), []
    for length in (13, 27):
        out = torch.empty(length)
        rounded, tagged = compiled(ramp(length), torch.zeros(length).long(), out, ramp(3).as_subclass(Offset))
        results.append((out, rounded, type(tagged), tagged.tolist()))
    return results


@conformance
def test_cumulative_batch_statistics_take_a_graph_break(compile):
    norm = nn.BatchNorm1d(3, momentum=None)
    compiled = compile(lambda batch: norm(batch * 2).relu())
    return [compiled(ramp(5, 3).sin() + step) for step in range(3)], dict(norm.named_buffers())
