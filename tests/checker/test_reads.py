"""Every read finds its value."""

import pytest
import torch

from mutsafe_backend.checker import check_plan
from mutsafe_backend.ir.expr import below, const
from mutsafe_backend.ir.index import Lookup, Symbol, Var
from mutsafe_backend.ir.values import Host

from .building import Sketch, call, define, doubled, like, load, part, tensor, update
from .verdicts import assert_accepted, assert_rejected

x, y, z = tensor("x", 8), tensor("y", 4), tensor("z", 4)
x1, x2 = like(x, "x1"), like(x, "x2")
i, S = Var("i", 4), Symbol("s", 2, 3)
ZERO = const(0, torch.float32)


def zeroed(result, destination, start):
    return update(result, destination, [i], i + start, ZERO)


def after_zeroing_the_upper_half(*others):
    return Sketch(x, *others, shares={x1: x, x2: x}).launch(zeroed(x1, x, 4))


def test_rejection_names_the_read_the_write_and_their_lines():
    plan = after_zeroing_the_upper_half().launch(doubled(y, x, 1)).plan(y, obligations={x: x1})
    assert check_plan(plan) == (
        "the read of x at i + 1 in buffer_x by make_y (model.py: y = ...) is clobbered by "
        "the write of x1 at i + 4 in buffer_x by make_x1 (model.py: x1 = ...)"
    )


def test_old_value_stays_readable_outside_the_write():
    assert_accepted(after_zeroing_the_upper_half().launch(doubled(y, x)).plan(y, obligations={x: x1}))


def test_read_before_its_definition():
    plan = Sketch(x).launch(doubled(y, x)).launch(doubled(z, y)).plan(z, order=[1, 0])
    assert_rejected(plan, "by make_z", "does not find y there")


def test_load_in_a_mask_is_a_read():
    statement = define(y, [i], i, load(z, i, mask=load(x, i + 4) > 0))
    assert_rejected(
        after_zeroing_the_upper_half(z).launch(statement).plan(y, obligations={x: x1}), "read of x at i + 4"
    )


def test_load_in_a_lookup_is_a_read():
    found = Lookup(load(x, i + 4).to(torch.int64), 4)
    for statement in (define(y, [i], i, load(z, found)), update(y, z, [i], found, ZERO)):
        plan = after_zeroing_the_upper_half(z).launch(statement).plan(y, obligations={x: x1})
        assert_rejected(plan, "read of x at i + 4", "clobbered")


@pytest.mark.parametrize(("extent", "accepted"), [(4, True), (5, False)])
def test_lookup_may_find_any_position_in_its_extent(extent, accepted):
    statement = define(y, [i], i, load(x, Lookup(load(z, i).to(torch.int64), extent)))
    plan = after_zeroing_the_upper_half(z).launch(statement).plan(y, obligations={x: x1})
    assert (check_plan(plan) is None) == accepted


def test_masked_load_may_reach_outside_its_value():
    statement = define(y, [i], i, load(x, i - 2, mask=~below(i, 2)))
    assert_accepted(after_zeroing_the_upper_half().launch(statement).plan(y, obligations={x: x1}))


def test_load_of_another_dtype_is_measured_in_bytes():
    wide = tensor("wide", 4, dtype=torch.float64)
    statement = define(wide, [i], i, load(x, i, dtype=torch.float64))
    assert_rejected(after_zeroing_the_upper_half().launch(statement).plan(wide, obligations={x: x1}), "clobbered")


def test_call_reads_only_what_its_arguments_view():
    assert_accepted(after_zeroing_the_upper_half().invoke(call("f", part(x, 0, 4))).plan(obligations={x: x1}))
    plan = after_zeroing_the_upper_half().invoke(call("f", [{"key": part(x, 1, 4)}])).plan(obligations={x: x1})
    assert_rejected(plan, "by make_f", "clobbered", "by make_x1")


def test_copy_reads_its_source():
    plan = after_zeroing_the_upper_half().copy(x, to=like(x, "spare")).plan(x, obligations={x: x1})
    assert_rejected(plan, "read of all of x in buffer_x by make_copy", "by make_x1")


def test_update_needs_its_destination():
    assert_rejected(Sketch(x).launch(zeroed(x1, x, 0)).plan(x1), "update of all of x in buffer_x1", "does not find x")
    assert_accepted(Sketch(x).copy(x, to=x1).launch(zeroed(x1, x, 0)).plan(x1))


def test_update_inherits_what_its_destination_has_lost():
    def reading(start):
        sketch = Sketch(x, shares={x2: x1}).copy(x, to=x1).launch(zeroed(x1, x, 4)).launch(zeroed(x2, x, 0))
        return sketch.launch(doubled(y, x2, start)).plan(y)

    assert_accepted(reading(0))
    assert_rejected(reading(1), "read of x2", "write of x1")


def test_call_may_read_what_it_updates():
    def updating(view):
        sketch = after_zeroing_the_upper_half().invoke(call("f", view, updates={x2: x}))
        return sketch.plan(obligations={x: x1})

    assert_rejected(updating(part(x2, 4, 1)), "read of x at", "by make_f", "write of x1")
    assert_rejected(updating(part(x2, 0, 1)), "read of all of x1", "by make_f")


def test_use_of_a_borrowing_result_reads_its_lenders():
    pending, awaited = like(x, "pending"), like(x, "awaited")
    sketch = Sketch(x, shares={x1: x})
    sketch.invoke(call("send", x, returns=[pending], borrows=[x]))
    sketch.invoke(call("wait", pending, returns=[awaited], borrows=[pending]))
    sketch.launch(zeroed(x1, x, 4)).launch(doubled(y, awaited))
    assert_accepted(sketch.plan(y, obligations={x: x1}))
    early = sketch.plan(y, obligations={x: x1}, order=[0, 2, 1, 3])
    assert_rejected(early, "all of x in buffer_x, which pending borrows, by make_wait", "write of x1")
    assert_rejected(sketch.plan(pending, obligations={x: x1}), "which pending borrows, by the caller")


def test_host_may_borrow_and_pass_the_loan_on():
    sparse, dense = Host("sparse"), like(x, "dense")
    sketch = Sketch(x, shares={x1: x}).invoke(call("wrap", x, returns=[sparse], borrows=[x]))
    sketch.invoke(call("values", sparse, returns=[dense], borrows=[x]))
    sketch.launch(doubled(y, dense)).launch(zeroed(x1, x, 4))
    assert_accepted(sketch.plan(y, obligations={x: x1}))
    assert_rejected(sketch.plan(y, obligations={x: x1}, order=[0, 3, 1, 2]), "which sparse borrows, by make_values")
    assert_rejected(sketch.plan(y, obligations={x: x1}, order=[0, 1, 3, 2]), "which dense borrows, by make_y")
    assert_rejected(sketch.plan(sparse, obligations={x: x1}), "which sparse borrows, by the caller")


def test_nothing_is_proven_from_a_hint():
    result = tensor("result", S)
    sketch = Sketch(x, shares={x1: x}, symbols=[S]).launch(zeroed(x1, x, 4)).launch(doubled(result, x))
    assert_rejected(sketch.plan(result, obligations={x: x1}), "clobbered")


def late_reads(count, width, stale=None):
    """Zeroes one column after another, and only then reads each from the value in which it was zeroed."""
    versions = [tensor(f"x{n}", 4, count, strides=(count * width, width)) for n in range(count + 1)]
    sketch = Sketch(versions[0], shares=dict.fromkeys(versions, versions[0]), symbols=[S])
    for n in range(count):
        sketch.launch(update(versions[n + 1], versions[n], [i], (i * count + n) * width, ZERO))
    for n in range(count):
        version = versions[0 if n == stale else n + 1]
        sketch.launch(define(like(y, f"y{n}"), [i], i, load(version, (i * count + n) * width)))
    return sketch.plan(obligations={versions[0]: versions[-1]})


@pytest.mark.parametrize("width", [1, S])
def test_one_clobbering_write_is_found_among_many(width):
    for stale in range(21):
        assert_rejected(late_reads(21, width, stale), f"by make_y{stale} ", f"write of x{stale + 1} ")


@pytest.mark.parametrize("width", [1, S])
def test_late_reads_are_not_compared_with_every_write(width, comparisons):
    assert_accepted(late_reads(256, width))
    assert 0 < len(comparisons) < 256 * 20
