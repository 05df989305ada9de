"""Inputs that share memory, or lie elsewhere in it than when the graph was traced."""

import warnings

import pytest
import torch

from mutsafe_backend import MutsafeWarning, UnsupportedError
from mutsafe_backend.frontend.guards.variants import MOST_VARIANTS

from ..support import Compiler, assert_same, conformance, outcome, ramp, runs_uncompiled


def bump_then_read(written, read):
    written.add_(100)
    return read * 2


def traces():
    return torch._dynamo.utils.counters["aot_autograd"]["total"]


@conformance
def test_each_call_is_judged_by_its_own_aliasing(compile):
    f, buffers = compile(bump_then_read), [ramp(12) for _ in range(4)]
    places = [(0, 6), (0, 2), (5, 3), (4, 4)]
    return [f(buffer[a : a + 4], buffer[b : b + 4]) for buffer, (a, b) in zip(buffers, places)], buffers


@conformance
def test_overlap_under_dynamic_shapes(compile):
    f, buffers = compile(bump_then_read, dynamic=True), [ramp(20) for _ in range(3)]
    return [f(buffer[2 : 2 + n], buffer[7 : 7 + n]) for buffer, n in zip(buffers, (4, 8, 9))], buffers


@conformance
def test_overlapping_views_of_an_activation_keep_their_gradients(compile):
    def f(head, middle):
        head.mul_(3)
        return middle.sin()

    weight = ramp(8).requires_grad_()
    activation = weight * 0.1
    out = compile(f)(activation[:4], activation[2:7])
    (out.sum() + activation.square().sum()).backward()
    return out, activation, weight.grad


@conformance
def test_parameter_and_its_detached_alias(compile):
    def f(alias, parameter):
        alias.mul_(0.5)
        return parameter.sin()

    parameter = ramp(6).requires_grad_()
    out = compile(f)(parameter.detach()[1:], parameter)
    out.sum().backward()
    return out, parameter, parameter.grad


@conformance
def test_write_to_one_view_does_not_invalidate_its_saved_sibling(compile):
    def f(left, right):
        left.mul_(2)
        return right.sin()

    weight = ramp(8).requires_grad_()
    activation = weight + 1
    out = compile(f)(activation[:4], activation[4:])
    (out.sum() + activation.sum()).backward()
    return out, weight.grad


@runs_uncompiled("gradients do not go to one base")
def test_overlapping_leaves(compile):
    def f(first, second):
        with torch.no_grad():
            first.add_(1)
        return first.sin().sum() + second.cos().sum()

    buffer = ramp(8)
    first, second = buffer[:5].detach().requires_grad_(), buffer[3:].detach().requires_grad_()
    compile(f)(first, second).backward()
    return buffer, first.grad, second.grad


@runs_uncompiled("differ in size")
def test_overlapping_inputs_of_two_widths(compile):
    buffer = ramp(8, dtype=torch.int32)
    return compile(bump_then_read)(buffer[:4], buffer.view(torch.int16)[6:]), buffer


@runs_uncompiled("plain views of one storage")
def test_two_storages_over_one_memory(compile):
    memory = bytearray(32)
    first, second = (torch.frombuffer(memory, dtype=torch.int32) for _ in range(2))
    return compile(bump_then_read)(first[:4], second[2:6]), first.clone()


@conformance
def test_explicit_offset_follows_the_storage_and_not_the_input(compile):
    f, buffer = compile(lambda x: x.as_strided((3,), (1,), 5) * 2), ramp(16)
    return f(buffer[4:10]), f(buffer[3:9]), f(buffer[8:14])


@conformance
def test_read_beyond_an_input_sees_the_write_to_its_neighbour(compile):
    def f(window, neighbour):
        neighbour.neg_()
        return window.as_strided((6,), (1,)) + 1

    f, buffer = compile(f), ramp(8)
    return f(ramp(8)[:4], ramp(8)[4:]), f(buffer[:4], buffer[4:]), buffer


@conformance
def test_versions_move_as_in_eager(compile):
    def f(plain, listed, hidden, read):
        plain.add_(read)
        torch._foreach_mul_([listed], 2)
        hidden.data.sub_(1)

    tensors = [ramp(3) for _ in range(4)]
    compile(f)(*tensors)
    return tensors, [tensor._version > 0 for tensor in tensors]


@conformance
def test_write_in_backward_is_seen_by_autograd(compile):
    class Count(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, counter):
            ctx.save_for_backward(counter)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].add_(1)
            return grad * 2, None

    x, counter = ramp(3).requires_grad_(), ramp(3)
    out, other = compile(lambda x, counter: Count.apply(x, counter))(x, counter), (x * counter).sum()
    out.sum().backward()
    return counter, outcome(other.backward)


@pytest.mark.parametrize("cut", [lambda flat: flat.split(4), lambda flat: flat.view(4, 6).unbind(1)])
def test_disjoint_views_of_one_buffer_need_no_variant(compile, cut):
    flat, before = ramp(24), traces()
    compile(lambda *pieces: torch._foreach_add_(pieces[:3], pieces[3:]))(*cut(flat))
    expected = ramp(24)
    torch._foreach_add_(cut(expected)[:3], cut(expected)[3:])
    assert_same(expected, flat)
    assert traces() == before + 1


def test_meta_tensors_do_not_overlap(compile):
    before = traces()
    result = compile(bump_then_read)(torch.empty(4, device="meta"), torch.empty(4, device="meta"))
    assert result.is_meta and traces() == before + 1


def test_one_variant_serves_a_sliding_window(compile):
    f, buffer, expected, before = compile(bump_then_read), ramp(12), ramp(12), traces()
    for n in range(5):
        assert_same(
            bump_then_read(expected[n : n + 4], expected[n + 1 : n + 5]), f(buffer[n : n + 4], buffer[n + 1 : n + 5])
        )
    assert traces() == before + 2


def test_variants_are_bounded_and_the_rest_warn_once():
    f, size = Compiler(target="aten")(bump_then_read), MOST_VARIANTS + 3
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for shift in range(size):
            buffer, expected = ramp(2 * size), ramp(2 * size)
            assert_same(
                bump_then_read(expected[:size], expected[shift:][:size]), f(buffer[:size], buffer[shift:][:size])
            )
    (warning,) = (each for each in caught if each.category is MutsafeWarning)
    assert f"more than {MOST_VARIANTS} ways" in str(warning.message)


def test_strict_refuses_a_call_before_it_writes_anything(compile):
    buffer = ramp(8, dtype=torch.int32)
    with pytest.raises(UnsupportedError, match=r"test_admit_inputs\.py:\d+: written\.add_\(100\)"):
        compile(bump_then_read)(buffer[:4], buffer.view(torch.int16)[6:])
    assert_same(ramp(8, dtype=torch.int32), buffer)


@torch.compiler.allow_in_graph
def head_of_storage(x):
    return x.as_strided((2,), (1,), 0) * 2


_LIBRARY = torch.library.Library("mutsafe_tests", "FRAGMENT")
_LIBRARY.define("composite_head(Tensor x) -> Tensor")
_LIBRARY.impl("composite_head", head_of_storage, "CompositeImplicitAutograd")


@conformance
def test_as_strided_where_dynamo_does_not_see_it(compile):
    by_function = compile(lambda x: head_of_storage(x))
    by_operator = compile(lambda x: torch.ops.mutsafe_tests.composite_head(x))
    return [fn(ramp(8)[start : start + 4]) for fn in (by_function, by_operator) for start in (2, 0, 3)]
