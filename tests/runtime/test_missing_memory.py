"""Tensors that have no memory, or too little, never reach a kernel."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from mutsafe_backend import MutsafeError
from mutsafe_backend.runtime.memory import Use, memory_check
from mutsafe_backend.runtime.toolchain import toolchain

from ..support import assert_matches_eager, assert_same, conformance, mixed
from ..support.differential import expect_compilation

_FREED = "storage was freed or shrunk"
_zeros = torch._efficientzerotensor


def _resize(tensor, elements):
    tensor.untyped_storage().resize_(elements * tensor.itemsize)
    return tensor


def _refill(tensor, elements):
    if elements:
        _resize(tensor, elements).fill_(3)
    else:
        _resize(tensor, 0)


class _Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda each: each.inner, args), **(kwargs or {}))


_RESULTS = {
    "meta": lambda x: torch.empty_like(x, device="meta"),
    "freed": lambda x: _resize(x.clone(), 0),
    "zeros": lambda x: _zeros(x.shape),
    "wrapper": lambda x: _Wrapper(x.clone()),
}

_library = torch.library.Library("missing_memory", "DEF")
_library.define("result(Tensor x, str kind) -> Tensor")
_library.impl("result", lambda x, kind: _RESULTS[kind](x), "CPU")
_library.impl("result", lambda x, kind: torch.empty_like(x), "Meta")
_library.define("resize(Tensor(a!) x, int elements) -> ()")
_library.impl("resize", _refill, "CPU")
_library.impl("resize", lambda x, elements: None, "Meta")
_operators = torch.ops.missing_memory


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_input_whose_storage_was_freed_or_shrunk(compile, target, dynamic):
    def fn(x, weight, total):
        total += x[2:].sin().sum(0)
        return x @ weight.t()

    def inputs():
        return [mixed(8, 12)[1:, 3::2], mixed(6, 5), mixed(9)[4:]]

    compiled = compile(fn, dynamic=dynamic)
    with expect_compilation(target):
        compiled(*inputs())
    for place, whole in enumerate((96, 30, 9)):
        for elements in (0, whole - 1):
            arguments = inputs()
            _resize(arguments[place], elements)
            with pytest.raises(MutsafeError, match=f"needs {4 * whole} bytes.*has {4 * elements}.*{_FREED}"):
                compiled(*arguments)
    assert_same(fn(*inputs()), compiled(*inputs()))


@conformance
def test_storage_that_is_not_reached_may_be_missing(compile):
    fn = compile(lambda x, model: x.sin() + torch.ones_like(model) + torch.rand_like(model))
    first = fn(mixed(10)[:6], mixed(6))
    return first, fn(_resize(mixed(10)[:6], 6), _resize(mixed(6), 0))


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_saved_tensor_that_is_freed_before_backward(compile, target, retain_graph):
    flat = mixed(40)
    x, weight = mixed(4, 16).requires_grad_(), flat[8:24]
    with expect_compilation(target):
        loss = compile(lambda x, weight: (x * weight).tanh().sum())(x, weight)
        _resize(flat, 0)
        with pytest.raises(MutsafeError, match=_FREED):
            torch.autograd.grad(loss, x, retain_graph=True)
    _resize(flat, 40).data.copy_(mixed(40))
    expected = torch.autograd.grad((x * weight).tanh().sum(), x)
    assert_same(expected, torch.autograd.grad(loss, x, retain_graph=retain_graph))


def test_a_gradient_whose_storage_was_freed(compile):
    x = mixed(12).requires_grad_()
    result, gradient = compile(lambda x: x.sin())(x), mixed(12)
    with pytest.raises(RuntimeError, match=_FREED):
        result.backward(_resize(gradient, 0))


@conformance
def test_zero_tensors_are_zeros(compile):
    fn, x = compile(lambda x, y: (x + 1).exp() + y[:, 1:].sum(1)), mixed(5).requires_grad_()
    results = [fn(*args) for args in [(_zeros(5), mixed(5, 4)), (_zeros(9)[4:], _zeros(5, 4)), (x, _zeros(5, 4))]]
    (gradient,) = torch.autograd.grad(results[-1], x, _zeros(5))
    return results, gradient + torch.ones(5)


def test_verify_takes_a_zero_tensor(compile):
    fn = compile(lambda x: x.sin() + 2, options={"verify": True})
    assert_same(torch.full((5,), 2.0), fn(_zeros(5)))


def test_a_zero_tensor_is_immutable(compile):
    with pytest.raises(RuntimeError, match="immutable"):
        compile(lambda x: x.add_(1))(_zeros(5))


@pytest.mark.parametrize(("kind", "error"), [("meta", "device meta"), ("freed", _FREED), ("wrapper", "_Wrapper")])
def test_a_custom_operator_returns_no_memory(compile, target, kind, error):
    """The graph writes its input, so the call cannot be made again uncompiled."""
    if target == "aten" and kind != "freed":
        pytest.skip("ATen takes such a tensor")
    with pytest.raises(MutsafeError, match=f"(?=.*missing_memory.result).*{error}"):
        compile(lambda x: x.add_(_operators.result(x, kind).sin()))(mixed(7))


@conformance
def test_a_custom_operator_returns_zeros(compile):
    return compile(lambda x: _operators.result(x, "zeros").cos() + x)(mixed(7))


def test_a_custom_operator_allocates_or_frees_its_operand(compile, target):
    def fn(x, elements):
        _operators.resize(x, elements)
        return x.sin()

    def case(compile):
        compiled = compile(fn, dynamic=False)
        return compiled(mixed(7), 7), compiled(_resize(mixed(7), 0), 7)

    assert_matches_eager(case, target=target)
    with pytest.raises(MutsafeError, match=_FREED):
        compile(fn, dynamic=False)(mixed(7), 0)


def test_c_and_python_agree_to_the_byte(cc):
    in_c, check = toolchain().runtime.memory_check([1], lambda _: "doubt"), memory_check({1: Use("it")}, None)
    views = (lambda x: x, lambda x: x[1:, 2:5].t(), lambda x: x[2, 3], lambda x: x[:1].expand(9, 6), lambda x: x[3:3])
    for dtype in (torch.bool, torch.float16, torch.complex128):
        for view, end in zip(views, (24, 23, 16, 6, 0)):
            for size in range(24 * dtype.itemsize + 1):
                tensor = view(torch.empty(4, 6, dtype=dtype))
                tensor.untyped_storage().resize_(size)
                assert (in_c([None, tensor]) is None) == (size >= end * dtype.itemsize)
                if size >= end * dtype.itemsize:
                    check([None, tensor])
                else:
                    with pytest.raises(MutsafeError):
                        check([None, tensor])
    others = (_zeros(4)[1:], torch.empty(4, device="meta")[1:], _Wrapper(torch.ones(4)), None)
    assert all(in_c([None, each]) == "doubt" for each in others)
    assert in_c([None, torch.nn.Parameter(torch.ones(4))]) is None
    with pytest.raises(IndexError):
        in_c([None])
