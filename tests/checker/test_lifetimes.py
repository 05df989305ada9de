"""Buffers and hosts are used only between their allocation and their free."""

import re
from dataclasses import replace

import pytest

from mutsafe_backend.ir.index import Symbol
from mutsafe_backend.ir.plan import Allocate, Free
from mutsafe_backend.ir.printer import format_plan
from mutsafe_backend.ir.values import Host

from .building import Sketch, call, doubled, tensor
from .verdicts import assert_accepted, assert_rejected

x, y, z = (tensor(name, 4) for name in "xyz")
CHAIN = Sketch(x).launch(doubled(y, x)).launch(doubled(z, y)).plan(z)


def reordered(plan, *order):
    return replace(plan, steps=tuple(plan.steps[number] for number in order))


def test_each_buffer_lives_from_its_first_use_to_its_last():
    steps = re.findall(r"^(allocate \w+|kernel|free .*)", format_plan(CHAIN), re.MULTILINE)
    assert steps == ["allocate buffer_y", "kernel", "free buffer_x", "allocate buffer_z", "kernel", "free buffer_y"]
    assert_accepted(CHAIN)
    assert_accepted(reordered(CHAIN, 3, 0, 1, 4, 5, 2))


@pytest.mark.parametrize(
    ("order", "fault"),
    [
        ((1, 0, 2, 3, 4, 5), "make_y (model.py: y = ...) uses buffer_y before its allocation"),
        ((0, 1, 2, 3, 5, 4), "make_z (model.py: z = ...) uses buffer_y after its free"),
        ((0, 1, 0, 2, 3, 4, 5), "buffer_y is allocated twice"),
        ((0, 1, 2, 3, 4, 5, 0), "buffer_y is allocated twice"),
        ((0, 1, 2, 3, 4, 5, 2), "buffer_x is freed twice"),
        ((5, 0, 1, 2, 3, 4), "buffer_y is freed before its allocation"),
        ((0, 1, 2, 3, 4), "buffer_y is never freed"),
        ((0, 1, 3, 4, 5), "buffer_x is never freed"),
    ],
)
def test_a_misplaced_allocation_or_free_is_named(order, fault):
    assert_rejected(reordered(CHAIN, *order), fault)


def test_results_and_constants_are_not_freed():
    plan = Sketch(constants=[x]).launch(doubled(y, x)).plan(y)
    assert_accepted(plan)
    for buffer, fault in ((plan.exit[y], "the caller gets buffer_y after its free"), (plan.entry[x], "is a constant")):
        assert_rejected(replace(plan, steps=(*plan.steps, Free((buffer,)))), fault)


def test_a_host_is_freed_after_its_last_use():
    number = Host("number")
    plan = Sketch().invoke(call("item", returns=[number])).invoke(call("f", number)).plan()
    assert_accepted(plan)
    assert_rejected(reordered(plan, 0, 2, 1), "uses number after its free")
    assert_rejected(reordered(plan, 0, 1), "number is never freed")


def test_a_result_is_allocated_exactly_if_its_call_takes_out():
    product = call("f", x, x, returns=[y], function="aten.mm.default")
    given, own = (Sketch(x).invoke(product, out).plan(y) for out in (True, False))
    assert_accepted(given)
    assert_accepted(own)
    assert_rejected(reordered(given, 1, 2), "uses buffer_y before its allocation")
    assert_rejected(replace(own, steps=(Allocate(own.exit[y]), *own.steps)), "buffer_y is allocated twice")
    assert_rejected(Sketch(x).invoke(call("f", x, returns=[y]), out=True).plan(y), "cannot write its result")


def test_a_lender_may_be_freed_but_is_never_used_again():
    sketch = Sketch(x).launch(doubled(y, x)).invoke(call("alias", y, returns=[z], borrows=[y])).invoke(call("f", z))
    plan = sketch.plan()
    assert plan.steps[4].items == (sketch.buffer(y),) and plan.steps[5] is plan.work[-1]
    assert_accepted(plan)
    assert_rejected(reordered(plan, 0, 1, 2, 3, 4, 0, 5, 6), "buffer_y is allocated twice")


def test_an_allocation_waits_for_its_size_and_for_the_checks_of_it():
    size = Symbol("u0", 0, 2)
    sketch = Sketch(x).invoke(call("count", x, returns=[size], barrier=True))
    plan = sketch.invoke(call("assertion", size, barrier=True)).launch(doubled(tensor("y", size), x)).plan()
    assert_accepted(plan)
    assert_rejected(reordered(plan, 2, 0, 1, 3, 4), "the allocation of buffer_y needs u0")
    assert_rejected(reordered(plan, 0, 2, 1, 3, 4), "the allocation of buffer_y runs before make_assertion")
