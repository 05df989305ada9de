"""Kernels are compared with the program's statements."""

from dataclasses import replace

import pytest

from mutsafe_backend.ir.expr import below, where
from mutsafe_backend.ir.index import Var
from mutsafe_backend.ir.statements import Check

from .building import Sketch, define, like, load, origin, tensor, update
from .verdicts import assert_accepted, assert_rejected

x, y, z = tensor("x", 12), tensor("y", 6), tensor("z", 6)
i, row, column = Var("i", 6), Var("row", 2), Var("column", 3)


def running(fused, *statements):
    """A plan with the one kernel statement `fused`, for a program of `statements`."""
    plan = Sketch(x).launch(fused).plan()
    return replace(plan, program=replace(plan.program, nodes=statements))


def difference(loops, at, shift=1):
    return define(y, loops, at, load(x, at + shift) - load(x, at))


def positive(address):
    return Check(
        loops=(i,), body=load(x, address) > 0, origins=(origin("y"),), error="builtins.IndexError", message="too low"
    )


def test_loops_may_be_split_and_merged():
    flat, nested = difference([i], i), difference([row, column], row * 3 + column)
    assert_accepted(running(flat, nested))
    assert_accepted(running(nested, flat))


@pytest.mark.parametrize(
    "fused",
    [
        pytest.param(difference([i], i, shift=2), id="load shifted"),
        pytest.param(difference([i], i, shift=0), id="load shifted onto another"),
        pytest.param(replace(difference([i], i), address=i - 1), id="store shifted"),
        pytest.param(difference([row, column], row * 2 + column), id="stride changed"),
        pytest.param(difference([column], column + 3), id="loop cut short"),
    ],
)
def test_kernel_touches_what_the_program_does(fused):
    assert_rejected(running(fused, difference([i], i)), "does not compute y as make_y (model.py: y = ...) does")


def test_update_keeps_its_combiner():
    x1 = like(x, "x1")
    statement = update(x1, x, [i], i, load(x, i + 6))
    plan = Sketch(x, shares={x1: x}).launch(statement).plan(obligations={x: x1})
    accumulating = replace(plan.program, nodes=(replace(statement, combiner="add"),))
    assert_rejected(replace(plan, program=accumulating), "does not compute x1")


def test_definition_is_forwarded_only_within_an_iteration():
    producer, fused = define(y, [i], i, load(x, i) * 2), define(z, [i], i, load(x, i) * 2 + 1)
    assert_accepted(running(fused, producer, define(z, [i], i, load(y, i) + 1)))
    assert_rejected(running(fused, producer, define(z, [i], i, load(y, 5 - i) + 1)), "does not compute z")


def test_simplification_may_drop_a_branch():
    original = define(y, [i], i, where(below(i, 3), load(x, i), load(x, i + 6)))
    assert_accepted(running(define(y, [i], i, load(x, i + 6)), original))
    assert_rejected(running(define(y, [i], i, load(x, i + 5)), original), "does not compute y")


def test_every_check_is_made():
    assert_accepted(running(positive(i), positive(i)))
    assert_rejected(running(positive(i), positive(i + 6), positive(i)), "no kernel makes the check 'too low' of make_y")
    assert_rejected(running(positive(i + 1), positive(i)), "does not check 'too low'")
