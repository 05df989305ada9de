"""The launches of a batch may run in any order or at once."""

import random
from dataclasses import replace

import pytest
import torch

from mutsafe_backend.ir.expr import const
from mutsafe_backend.ir.index import Var
from mutsafe_backend.ir.plan import Batch
from mutsafe_backend.ir.statements import Check

from .building import Sketch, call, doubled, like, load, origin, tensor, update
from .verdicts import assert_accepted, assert_rejected

x, y, z = tensor("x", 8), tensor("y", 4), tensor("z", 4)
x1 = like(x, "x1")
i = Var("i", 4)
ZERO = const(0, torch.float32)


def pieces(starts):
    """One batch, which zeroes four elements of an input at each start."""
    versions = [tensor(f"x{n}", max(starts) + 4) for n in range(len(starts) + 1)]
    sketch = Sketch(versions[0], shares=dict.fromkeys(versions, versions[0]))
    for old, new, start in zip(versions, versions[1:], starts):
        sketch.launch(update(new, old, [i], i + start, ZERO))
    return sketch.batch(len(starts)).plan(obligations={versions[0]: versions[-1]})


def test_launches_may_read_the_same_memory():
    assert_accepted(Sketch(x).launch(doubled(y, x)).launch(doubled(z, x)).batch(2).plan(y, z))


def test_no_launch_reads_what_another_defines():
    plan = Sketch(x).launch(doubled(y, x)).launch(doubled(z, y)).batch(2).plan(z)
    assert_rejected(plan, "read of y", "write of y", "same batch")


def test_no_launch_overwrites_what_another_reads():
    def reading(start):
        sketch = Sketch(x, shares={x1: x}).launch(doubled(y, x, start)).launch(update(x1, x, [i], i + 4, ZERO))
        return sketch.batch(2).plan(y, obligations={x: x1})

    assert_accepted(reading(0))
    assert_rejected(reading(1), "read of x at i + 1", "write of x1", "same batch")


def test_no_launch_overwrites_what_another_borrows():
    sketch = Sketch(x, shares={x1: x}).invoke(call("alias", x, returns=[y], borrows=[x]))
    sketch.launch(doubled(z, y)).launch(update(x1, x, [i], i + 4, ZERO))
    assert_accepted(sketch.plan(z, obligations={x: x1}))
    assert_rejected(sketch.batch(2).plan(z, obligations={x: x1}), "which y borrows", "same batch")


def test_one_shared_element_is_found_among_many_pieces():
    starts = random.Random(0).sample(range(0, 84, 4), 21)
    assert_accepted(pieces(starts))
    for place, start in enumerate(starts):
        assert_rejected(pieces([*starts[:place], abs(start - 1), *starts[place + 1 :]]), f"x{place + 1} ", "same batch")


def test_a_thousand_pieces_are_not_compared_in_pairs(comparisons):
    assert_accepted(pieces(random.Random(0).sample(range(0, 4000, 4), 1000)))
    assert 0 < len(comparisons) < 1000 * 10


def test_a_kernel_with_checks_is_alone():
    check = Check(loops=(i,), body=load(x, i) > 0, origins=(origin("c"),), error="builtins.IndexError", message="")
    sketch = Sketch(x).launch(doubled(y, x)).launch(check)
    assert_accepted(sketch.plan(y))
    assert_rejected(sketch.batch(2).plan(y), "make_c", "shares its batch")


@pytest.mark.parametrize("devices", [[], ["cpu", "meta"]])
def test_a_batch_has_one_device(devices):
    plan = Sketch(x).launch(doubled(y, x)).launch(doubled(z, x)).batch(2).plan(y, z)
    pairs = zip(plan.work, map(torch.device, devices))
    batch = Batch(tuple(replace(launch, kernel=replace(launch.kernel, device=device)) for launch, device in pairs))
    steps = tuple(batch if isinstance(step, Batch) else step for step in plan.steps)
    assert_rejected(replace(plan, steps=steps), "exactly one device")
