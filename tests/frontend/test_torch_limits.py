"""Where torch's trace is wrong or fails, a graph is repaired or runs uncompiled. A bug of ours is still raised."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import BackendCompilerFailed
from torch._higher_order_ops import scan

from mutsafe_backend import MutsafeError, MutsafeWarning, UnsupportedError
from mutsafe_backend.frontend.capture import admit, observer
from mutsafe_backend.lowering import walk

from ..support import Compiler, assert_matches_eager, broken_in_torch_2_11, conformance, ramp, runs_uncompiled


def wave():
    return torch.complex(ramp(3, 3), ramp(3, 3).cos())


LAZY_WRITES = {
    "conjugate": lambda z: z.conj()[1].add_(1j),
    "adjoint": lambda z: z.mH.mul_(2j),
    "imaginary part": lambda z: z.conj().imag[0].mul_(3),
    "negative": lambda z: torch._neg_view(z)[1].add_(2 + 1j),
    "plain": lambda z: z[1].add_(1j),
}


@pytest.mark.parametrize("write", LAZY_WRITES.values(), ids=LAZY_WRITES)
def test_writes_through_lazy_views(write, target):
    def fn(*tensors):
        written = [*tensors[:2], tensors[2] * 2]
        for each in written:
            write(each)
        return written[2], [each.real * 2 + each.imag for each in written]

    def case(compile):
        inputs = wave(), wave().conj(), wave().requires_grad_()
        made, sums = compile(fn)(*inputs)
        return inputs, made, (made.is_conj(), made.is_neg()), sums, torch.autograd.grad(sums[2].sin().sum(), inputs[2])

    assert_matches_eager(case, target=target)


@runs_uncompiled("AOTAutograd cannot trace it .*view_as_real")
def test_a_write_to_one_part_of_a_row_of_a_conjugate(compile):
    z = wave()
    return compile(lambda z: z.conj()[1].imag.mul_(2) + z.real)(z), z


@broken_in_torch_2_11("Dynamo breaks the graph there itself")
@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
@pytest.mark.parametrize("in_tensors", [False, True])
def test_quantizing(in_tensors, target):
    def case(compile):
        def fn(x, scale, zero):
            packed = torch.quantize_per_tensor(x * 2, scale, zero, torch.qint8)
            return packed.int_repr(), packed.dequantize() + 1

        numbers = [torch.tensor(each, device="cpu") if in_tensors else each for each in (0.05, 3)]
        return compile(fn)(ramp(3, 4).cpu() / 7, *numbers)

    assert_matches_eager(case, target=target, uncompiled="makes a quantized tensor")


@broken_in_torch_2_11("the backward of such a scan returns its own inputs, and so runs uncompiled")
@conformance
def test_scan_whose_backward_needs_its_carries(compile):
    weight, steps = (ramp(*shape).sin().requires_grad_() for shape in ((3, 3), (4, 2, 3)))

    def cell(state, x):
        first = (state[0] + x @ weight).tanh()
        second = (state[1] + first @ weight).tanh()
        return [first, second], second.clone()

    y = compile(lambda steps: scan(cell, [torch.zeros(2, 3), torch.zeros(2, 3)], steps)[1])(steps)
    return y, torch.autograd.grad(y.sum(), (weight, steps))


class Boxed(torch.Tensor):
    """A subclass that wraps one tensor, and whose views share its memory."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), inner.storage_offset(), device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"Boxed({self.inner})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, sizes, strides):
        return Boxed(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = Boxed(func(*(each.inner if isinstance(each, Boxed) else each for each in args), **(kwargs or {})))
        return torch.utils._python_dispatch.return_and_correct_aliasing(func, args, kwargs or {}, result)


@runs_uncompiled("AOTAutograd cannot trace it .*aliased inputs")
def test_overlapping_subclass_inputs(compile):
    whole = Boxed(ramp(4))
    return compile(lambda head, whole: head.mul_(2).sum() + whole)(whole[:2], whole).inner, whole.inner


@conformance
def test_gradient_of_a_jagged_input(compile):
    tokens = ramp(9, 4).sin().requires_grad_()
    ragged = torch.nested.nested_tensor_from_jagged(tokens, torch.tensor([0, 2, 7, 9]))
    y = compile(lambda ragged: F.layer_norm(ragged, (4,)).values().sin())(ragged)
    return y, torch.autograd.grad(y.sum(), tokens)


def test_numpy_arrays_that_are_updated_and_returned():
    def push(speed, pull):
        speed += 0.5 * pull
        return speed, speed[1:], speed.T, numpy.multiply(pull, 3, out=pull).reshape(3, 2)

    def case(compile):
        arrays = numpy.zeros((2, 3)), numpy.ones((2, 3))
        return [(each.tolist(), [numpy.shares_memory(each, a) for a in arrays]) for each in compile(push)(*arrays)]

    assert_matches_eager(case, target="auto")  # Dynamo cannot trace NumPy under a default device.


@torch.library.custom_op("mutsafe_tests::widened", mutates_args=())
def widened(x: torch.Tensor) -> torch.Tensor:
    return x.double() / 3


widened.register_fake(torch.empty_like)


@runs_uncompiled("the fake kernel of widened is wrong: it gives a torch.float32 .* for a torch.float64")
def test_a_wrong_fake_kernel(compile):
    compiled = compile(lambda x: widened(x + torch.rand_like(x)) * 2)
    return [compiled(ramp(3)) for _ in range(2)], torch.rand(2)


def test_a_wrong_fake_kernel_is_refused_under_strict(compile):
    with pytest.raises(UnsupportedError, match="fake kernel of widened"):
        compile(lambda x: widened(x) * 2)(ramp(3))


def test_a_call_that_may_have_written_is_not_made_again(target):
    x = ramp(3)
    with pytest.raises(MutsafeError, match="its fake implementation is wrong"):
        Compiler(target=target)(lambda x: widened(x.add_(1)) * 2)(x)
    assert x[0] <= 2


def fail(*args, **kwargs):
    raise RuntimeError("a bug of ours")


@pytest.mark.parametrize(
    "where", [(observer, "call_with_meta_fixups"), (walk._Walk, "run")], ids=["tracing", "lowering"]
)
def test_a_bug_of_ours_is_raised(where, target, monkeypatch):
    monkeypatch.setattr(*where, fail)
    with pytest.raises(BackendCompilerFailed, match="a bug of ours"):
        Compiler(target=target)(lambda x: x + 1)(ramp(3))


def test_a_bug_of_ours_is_raised_where_torch_fails_too(target, monkeypatch):
    monkeypatch.setattr(observer, "call_with_meta_fixups", fail)
    with pytest.raises(BackendCompilerFailed, match="a bug of ours"):
        Compiler(target=target)(lambda z: z.conj()[1].imag.mul_(2) + z.real)(wave())


def test_a_mismatch_that_we_cause_is_raised(target, monkeypatch):
    def mistyped(module):
        (call,) = module.graph.find_nodes(op="call_method", target="double")
        call.target, call.op = torch.ops.mutsafe_tests.widened.default, "call_function"

    monkeypatch.setattr(admit, "split_off_views", mistyped)
    with pytest.raises(MutsafeError, match="was traced as"):
        Compiler(target=target)(lambda x: x.double() * 2)(ramp(3))


def test_a_returned_split_under_a_default_device(target):
    def case(compile):
        x = ramp(4)
        with torch.device(x.device):  # Dynamo then calls the method as a function.
            return compile(lambda x: x.mul_(2).split(2)[1])(x), x

    assert_matches_eager(case, target=target)


def test_as_strided_on_a_storage_that_has_shrunk(target):
    compiled, base = Compiler(target=target)(lambda x: x.as_strided((6,), (1,), 0).sin()), ramp(8)
    head = base[:2]
    compiled(head)
    base.untyped_storage().resize_(head.nbytes)
    with pytest.warns(MutsafeWarning, match="has shrunk"), pytest.raises(RuntimeError, match="out of bounds"):
        compiled(head)
