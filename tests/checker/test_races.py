"""What one kernel or one call may do to memory that it also reads."""

import pytest
import torch

from mutsafe_backend.ir.expr import Reduce, const
from mutsafe_backend.ir.index import Lookup, Var
from mutsafe_backend.ir.statements import Check, Partial

from .building import Sketch, call, define, like, load, origin, part, tensor, update
from .verdicts import assert_accepted, assert_rejected

x, y, mean = tensor("x", 4, 4), tensor("y", 4, 4), tensor("mean", 4)
x1, x2, mean1 = like(x, "x1"), like(x, "x2"), like(mean, "mean1")
i, j = Var("i", 4), Var("j", 4)
ELEMENT = i * 4 + j
ZERO = const(0, torch.float32)


def updating_x(loops, address, body, **options):
    sketch = Sketch(x, y, shares={x1: x}).launch(update(x1, x, loops, address, body), **options)
    return sketch.plan(obligations={x: x1})


def updating_mean(body, *others):
    sketch = Sketch(x, mean, shares={mean1: mean}).launch(define(mean1, [i], i, body), *others, columns=[j])
    return sketch.plan(obligations={mean: mean1})


def test_each_iteration_may_replace_its_own_element():
    assert_accepted(updating_x([i, j], ELEMENT, load(x, ELEMENT) + 1))
    assert_accepted(updating_x([i, j], 15 - j * 4 - i, load(x, 15 - j * 4 - i) + 1))


def test_kernel_may_read_where_it_does_not_write():
    assert_accepted(updating_x([i], i * 4, load(x, i * 4 + 1)))


@pytest.mark.parametrize("source", [j * 4 + i, ELEMENT - 1, 15 - ELEMENT, i * 4, 0], ids=str)
def test_iteration_may_not_read_what_another_writes(source):
    plan = updating_x([i, j], ELEMENT, load(x, source))
    assert_rejected(plan, f"read of x at {source} ", "write of x1 at 4*i + j", "model.py: x1", "different addresses")


@pytest.mark.parametrize("address", [i + j, i, Lookup(load(y, i).to(torch.int64), 4) * 4 + j], ids=str)
def test_equal_addresses_race_if_they_repeat(address):
    assert_rejected(updating_x([i, j], address, load(x, address) + 1), "several iterations")


def test_equal_addresses_race_if_the_elements_differ_in_size():
    body = load(x, ELEMENT, dtype=torch.int16).to(torch.float32)
    assert_rejected(updating_x([i, j], ELEMENT, body), "different addresses")


def test_row_may_be_reduced_and_then_replaced():
    element = load(x, ELEMENT)
    assert_accepted(updating_x([i, j], ELEMENT, element / Reduce("add", (j,), element), columns=[j]))


def test_row_may_replace_an_element_that_only_it_loads():
    assert_accepted(updating_mean(load(mean, i) + Reduce("add", (j,), load(x, ELEMENT))))


def test_row_may_not_replace_an_element_that_its_columns_load():
    centred, total = load(x, ELEMENT) - load(mean, i), Reduce("add", (j,), load(x, ELEMENT))
    check = Check(loops=(i, j), body=centred > 0, origins=(origin("check"),), error="builtins.IndexError", message="")
    assert_rejected(updating_mean(Reduce("add", (j,), centred)), "every column loads")
    assert_rejected(updating_mean(total, define(y, [i, j], ELEMENT, centred)), "every column loads")
    assert_rejected(updating_mean(total, check), "every column loads")


def test_stores_of_one_kernel_are_disjoint():
    def storing(second):
        first = update(x1, x, [i], i * 4, ZERO)
        sketch = Sketch(x, shares={x1: x, x2: x}).launch(first, update(x2, x1, [i], second, ZERO))
        return sketch.plan(obligations={x: x2})

    assert_accepted(storing(i * 4 + 1))
    assert_rejected(storing(i), "write of x2", "races with the write of x1")


def test_partial_defines_its_whole_result():
    runs = tensor("runs", 2, 4)
    fields = {"loops": (i, j), "origins": (origin(runs),), "over": (i,), "combiner": "add", "run": 2}
    partial = Partial(body=load(x, i + 4), result=runs, address=j, **fields)
    assert_accepted(Sketch(x).launch(partial, columns=[j]).plan(runs))
    # Its address alone names elements 0 to 3, but the second run goes to elements 4 to 7.
    plan = Sketch(x, shares={runs: x1}).copy(x, to=x1).launch(partial, columns=[j]).plan(runs)
    assert_rejected(plan, "write of all of runs", "partial results")


def test_call_may_not_read_what_it_writes_through_another_argument():
    def reading(view):
        return (
            Sketch(x, shares={x1: x}).invoke(call("f", part(x1, 0, 4), view, updates={x1: x})).plan(obligations={x: x1})
        )

    assert_accepted(reading(part(x, 4, 4)))
    assert_accepted(reading(part(x1, 3, 4)))
    assert_rejected(reading(part(x, 3, 4)), "read of x at", "write of x1 at", "same step")


def test_two_updates_of_one_call_do_not_share_a_buffer():
    both = call("f", part(x1, 0, 4), part(x2, 4, 4), updates={x1: x, x2: x})
    assert_rejected(Sketch(x, shares={x1: x, x2: x}).invoke(both).plan(obligations={x: x1}), "shares its buffer")


def test_step_may_not_write_what_its_operand_borrows():
    def borrowing():
        return Sketch(x, shares={x1: x}).invoke(call("alias", x, returns=[y], borrows=[x]))

    for sketch in (
        borrowing().launch(define(x1, [i, j], ELEMENT, load(y, ELEMENT))),
        borrowing().invoke(call("f", x1, y, updates={x1: x})),
        borrowing().copy(y, to=x),
    ):
        assert_rejected(sketch.plan(obligations={x: x1}), "which y borrows", "races with the write")
