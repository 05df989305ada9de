"""Inputs that share a storage, on the traced call or on a later one."""

import torch

from tests.support import conformance, mixed, ramp


@conformance
def test_inputs_overlap_on_second_call(compile):
    """Two inputs that were separate on the first call may overlap on the second."""

    def f(x, y):
        x.add_(1)
        return y * 2

    f, base = compile(f), mixed(8)
    return f(mixed(4), mixed(4)), f(base[0:4], base[1:5]), base


@conformance
def test_inputs_separate_on_second_call(compile):
    """Two inputs that overlapped on the first call may be separate on the second."""

    def f(x, y):
        x.add_(1)
        return y * 2

    f, base, a, b = compile(f), mixed(8), mixed(8), mixed(8) * 3
    return f(base[0:4], base[1:5]), f(a[0:4], b[1:5]), base, a, b


@conformance
def test_overlapping_inputs_move_on_second_call(compile):
    """The offsets of overlapping inputs in their base are not baked in."""

    def f(x, y):
        x.add_(1)
        return y * 2

    f, a, b = compile(f), mixed(8), mixed(8)
    return f(a[0:4], a[1:5]), f(b[3:7], b[2:6]), a, b


@conformance
def test_overlap_reverses_on_second_call(compile):
    """Overlapping inputs at new offsets are read and written at the new offsets."""

    def f(written, read):
        written.add_(100)
        return written - 2 * read

    step, first, second = compile(f), ramp(12), ramp(12)
    return step(first[0:5], first[2:7]), step(second[6:11], second[3:8]), first, second


@conformance
def test_view_of_overlapping_input_returned(compile):
    """A returned view is taken of its input, not of the base that the inputs share."""

    def f(x, y):
        x.add_(1)
        return y[1:3]

    base = mixed(8)
    return compile(f)(base[0:4], base[2:6]), base


@conformance
def test_view_of_offset_alias_after_write(compile):
    """A returned view of one of two aliased inputs starts at that input's offset."""

    def f(whole, tail):
        whole.mul_(-2)
        return tail[1]

    whole = ramp(6, 3)
    return whole, compile(f)(whole, whole[2:])


@conformance
def test_two_dtypes_in_one_arena(compile):
    """A write through one input is visible in an overlapping input of another dtype."""

    def f(values, bits):
        values.mul_(4)
        return bits >> 23

    arena = ramp(10)
    return arena, compile(f)(arena[:6], arena.view(torch.int32)[4:])


@conformance
def test_overlapping_parameters_updated_without_grad(compile):
    """Gradients reach the right input when two others overlap and one of them is updated."""

    def f(x, y, z):
        half = y.chunk(2)[1]
        with torch.no_grad():
            z.clamp_(-2, 3)
        x + 1
        return half

    a, b = mixed(8).requires_grad_(), mixed(4).requires_grad_()
    out = compile(f)(a[0:4], b, a[2:6])
    out.sum().backward()
    return out, a, b.grad


@conformance
def test_leaf_and_its_view_as_inputs(compile):
    """An update of a leaf is seen through its own view, passed as another input."""

    def f(x, y):
        with torch.no_grad():
            x.add_(2)
        return y * 2

    leaf = mixed(8).requires_grad_()
    return compile(f)(leaf, leaf[2:6]), leaf
