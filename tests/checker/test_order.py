"""Hosts, symbols, effects, and barriers."""

import torch

from mutsafe_backend.ir.expr import Scalar
from mutsafe_backend.ir.index import Symbol, Var
from mutsafe_backend.ir.values import Host

from .building import Sketch, call, define, doubled, load, part, tensor
from .verdicts import assert_accepted, assert_rejected

x, y = tensor("x", 4), tensor("y", 4)
i = Var("i", 4)
number, size = Host("number"), Symbol("u0", 0, 2)


def test_host_is_defined_before_use():
    scaled = define(y, [i], i, load(x, i) * Scalar(number, torch.float64).to(x.dtype))
    for sketch in (
        Sketch(x).invoke(call("item", x, returns=[number])).launch(scaled),
        Sketch(x).invoke(call("item", x, returns=[number])).invoke(call("y", [number])),
    ):
        assert_accepted(sketch.plan())
        assert_rejected(sketch.plan(order=[1, 0]), "make_y", "needs number before it is defined")
    assert_accepted(Sketch(x, number).launch(scaled).plan(y, number))
    assert_rejected(Sketch(x).plan(number), "the caller needs number")


def test_symbol_is_defined_before_use():
    def counted():
        return Sketch(x).invoke(call("count", x, returns=[size]))

    for sketch in (
        counted().launch(doubled(y, x, start=size)),
        counted().invoke(call("y", size + 1)),
        counted().invoke(call("y", part(x, size, 1))),
    ):
        assert_accepted(sketch.plan())
        assert_rejected(sketch.plan(order=[1, 0]), "make_y", "needs u0 before it is defined")


def test_ordered_calls_keep_their_order():
    sketch = Sketch().invoke(call("first", ordered=True)).invoke(call("pure")).invoke(call("second", ordered=True))
    assert_accepted(sketch.plan(order=[1, 0, 2]))
    assert_rejected(sketch.plan(order=[2, 1, 0]), "make_second", "runs before make_first")


def test_nothing_that_needs_a_found_size_crosses_a_barrier_upwards():
    sketch = Sketch(x).invoke(call("count", x, returns=[size], barrier=True)).invoke(call("earlier", size))
    sketch.invoke(call("assertion", size, barrier=True))
    sketch.launch(doubled(y, x, start=size)).invoke(call("later", size)).invoke(call("unrelated", x))
    assert_accepted(sketch.plan(order=[5, 0, 2, 4, 3, 1]))
    assert_rejected(sketch.plan(order=[0, 1, 3, 2, 4, 5]), "make_y", "runs before make_assertion")
    assert_rejected(sketch.plan(order=[0, 1, 4, 2, 3, 5]), "make_later", "runs before make_assertion")


def test_every_call_runs_once():
    sketch = Sketch().invoke(call("f"))
    assert_rejected(sketch.plan(order=[]), "make_f", "runs 0 times")
    assert_rejected(sketch.plan(order=[0, 0]), "make_f", "runs 2 times")
