"""Which buffers may be written, what fits in them, and what the caller is left with."""

from dataclasses import replace

import pytest
import torch

from mutsafe_backend.ir.expr import const
from mutsafe_backend.ir.index import Symbol, Var
from mutsafe_backend.ir.plan import Batch

from .building import Sketch, call, define, doubled, like, tensor, update
from .verdicts import assert_accepted, assert_rejected

x, y, z, w = (tensor(name, 4) for name in "xyzw")
x1 = like(x, "x1")
S = Symbol("s", 2, 4)


def filled(result):
    i = Var("i", result.layout.sizes[0])
    return define(result, [i], i * result.layout.strides[0], const(1, result.dtype))


def test_only_updated_inputs_are_written():
    assert_accepted(Sketch(x, shares={x1: x}).launch(doubled(x1, x)).plan(obligations={x: x1}))
    for sketch in (Sketch(x, shares={y: x}), Sketch(constants=[x], shares={y: x})):
        assert_rejected(sketch.launch(doubled(y, x)).plan(), "write of y", "make_y", "does not update x")


def test_a_donated_input_is_written_only_if_it_is_taken_over():
    sketch = Sketch(x, shares={y: x}).launch(doubled(y, x))
    assert_accepted(sketch.plan(y, donated=[x], taken=[x]))
    assert_rejected(sketch.plan(y, donated=[x]), "write of y", "does not update x")
    assert_rejected(sketch.plan(y, taken=[x]), "does not donate x")


def test_borrowing_result_is_never_written():
    sketch = Sketch(x, shares={z: y}).invoke(call("f", x, returns=[y], borrows=[x])).launch(doubled(z, y))
    assert_rejected(sketch.plan(z), "write of z", "y may share the memory of x")


def test_fresh_result_may_be_written():
    assert_accepted(Sketch(x, shares={z: y}).invoke(call("f", x, returns=[y])).launch(doubled(z, y)).plan(z))


def test_result_of_a_call_has_a_buffer_of_its_own():
    plan = Sketch(x, shares={z: y}).launch(doubled(y, x)).invoke(call("f", x, returns=[z])).plan(z)
    assert_rejected(plan, "z arrives in memory of its own")
    plan = Sketch(x, shares={y: z}).launch(doubled(y, x)).invoke(call("f", x, returns=[z])).plan(y)
    assert_rejected(plan, "z arrives in memory of its own")


def test_inputs_have_buffers_of_their_own():
    plan = Sketch(x, y).plan()
    assert_rejected(replace(plan, entry=dict.fromkeys([x, y], plan.entry[x])), "y arrives in memory of its own")


def test_every_value_is_placed():
    plan = Sketch(x).launch(doubled(y, x)).plan(y)
    assert_rejected(replace(plan, steps=(Batch((replace(plan.work[0], memory=plan.entry),)),)), "y is given no buffer")


@pytest.mark.parametrize(
    ("guest", "objection"),
    [
        (tensor("longer", 5), "does not fit"),
        (tensor("gapped", 4, strides=(2,)), "does not fit"),
        (tensor("perhaps_longer", S), "does not fit"),
        (tensor("wider", 2, dtype=torch.float64), "was made for torch.float32"),
        (tensor("elsewhere", 4, device=torch.device("meta")), "was made for torch.float32 on cpu"),
    ],
    ids=str,
)
def test_value_must_fit_its_buffer(guest, objection):
    assert_rejected(Sketch(shares={guest: y}, symbols=[S]).launch(filled(guest)).plan(), objection)


def test_smaller_value_of_the_same_element_size_fits():
    guest = tensor("guest", 3, dtype=torch.int32)
    assert_accepted(Sketch(shares={guest: y}).launch(filled(guest)).plan(guest))


def test_gaps_of_an_input_are_never_written():
    gapped = tensor("gapped", 4, strides=(2,))
    final = like(gapped, "final")
    for sketch in (
        Sketch(gapped, shares={y: gapped, final: gapped}).launch(filled(y)),
        Sketch(gapped, shares={final: gapped}).launch(filled(y)).copy(y, to=gapped),
    ):
        assert_rejected(sketch.launch(filled(final)).plan(obligations={gapped: final}), "write of", "does not fit")
    assert_accepted(Sketch(gapped).launch(filled(final)).copy(final, to=gapped).plan(obligations={gapped: final}))


def test_updated_input_ends_up_holding_its_obligation():
    assert_rejected(Sketch(x).launch(doubled(x1, x)).plan(obligations={x: x1}), "the caller", "does not find x1")
    sketch = Sketch(x, shares={x1: x, y: x}).launch(doubled(x1, x)).launch(update(y, x1, [], 3, const(0, x.dtype)))
    assert_rejected(sketch.plan(obligations={x: x1}), "all of x1 in buffer_x by the caller", "write of y at 3")


def test_result_is_whole_at_exit():
    sketch = Sketch(x, shares={z: y}).launch(doubled(y, x)).launch(doubled(z, y))
    assert_rejected(sketch.plan(y), "all of y in buffer_y by the caller", "write of z")


def test_final_value_of_an_input_is_returned_in_the_input():
    assert_accepted(Sketch(x).plan(x))
    assert_accepted(Sketch(x).launch(doubled(x1, x)).copy(x1, to=x).plan(x1, obligations={x: x1}))
    assert_rejected(Sketch(x).copy(x, to=y).plan(x), "in eager it is the input")


def test_other_results_have_memory_of_their_own():
    assert_rejected(Sketch(constants=[x]).plan(x), "returned in the memory of x")
    assert_accepted(Sketch(constants=[x]).copy(x, to=y).plan(x))
    sketch = Sketch(x, shares={x1: x}).launch(doubled(x1, x))
    assert_rejected(sketch.plan(x, obligations={x: x1}), "returned in the memory of x")


def test_results_that_would_not_even_overlap_share_no_buffer():
    even, odd = tensor("even", 2, strides=(2,)), tensor("odd", 0)
    plan = Sketch(shares={odd: even}).launch(filled(even)).plan(even, odd)
    assert_rejected(plan, "odd and even are both returned in buffer_even")
