"""Which writes to one buffer may run at once."""

import pytest
import torch

from mutsafe_backend import MutsafeWarning
from mutsafe_backend.bufferize import batches
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Batch
from tests.support import assert_same


@pytest.fixture
def batch_sizes(compile, target):
    if target == "aten":
        pytest.skip("needs generated kernels")

    def run(program, **options):
        x, a, b = torch.zeros(100), torch.randn(30), torch.randn(40)
        expected = x.clone()
        with recording() as compilations:
            assert_same(
                [program(expected, a, b), expected], [compile(program, fullgraph=True, options=options)(x, a, b), x]
            )
        return [len(step.launches) for step in compilations[0].plan.steps if isinstance(step, Batch)]

    return run


@pytest.mark.parametrize("start, sizes", [(30, [2]), (29, [1, 1])])
def test_pieces_share_a_batch_unless_they_have_an_element_in_common(batch_sizes, start, sizes):
    def program(x, a, b):
        x[:30] = a
        x[start : start + 40] = b

    assert batch_sizes(program) == sizes


def test_a_batch_that_races_gives_way_to_a_plan_that_batches_nothing(batch_sizes, monkeypatch):
    def program(x, a, b):
        x[:30] = a
        x[29:69] = b
        return a.sum(), b.amax()

    monkeypatch.setattr(batches, "precedes", lambda a, b: True)
    with pytest.warns(MutsafeWarning, match="races with the write .* in the same batch"):
        assert set(batch_sizes(program, strict=False)) == {1}


def test_a_piece_stays_behind_an_earlier_piece_that_waits_for_its_source(batch_sizes):
    def program(x, a, b):
        x[:30] = a.view(5, 6).softmax(0).flatten().flip(0)
        x[30:70] = b

    assert batch_sizes(program)[-1] == 2


def test_pieces_share_a_batch_in_whatever_order_they_are_written(batch_sizes):
    def program(x, a, b):
        for length, start in enumerate([40, 0, 80, 20, 60], 10):
            x[start : start + length] = a[:length]
        x[14:17] = b[:3]
        x[5:25] = b[:20]

    assert batch_sizes(program) == [6, 1]


def test_a_piece_waits_for_a_reader_of_the_whole(batch_sizes):
    def program(x, a, b):
        x[:30] = a
        total = x.sum()
        x[30:70] = b
        return total

    assert batch_sizes(program) == [1, 1, 1]


def test_a_scatter_may_reach_any_piece(batch_sizes):
    def program(x, a, b):
        x[70:] = a
        x[50:].index_fill_(0, torch.arange(40) + b.isnan(), 1.0)

    assert set(batch_sizes(program)) == {1}


def test_kernels_that_differ_only_in_a_detail_do_not_share_their_code(compile):
    def program(*tensors):
        a, b, c, d, e, f, g, h, i, j = tensors
        return a - b, c - c, d - e.t(), (f * 0.0).reciprocal(), (g * -0.0).reciprocal(), h.amax(1), i.amin(1), j.amax(0)

    tensors = [torch.rand(6, 6) + 1 for _ in range(10)]
    assert_same(program(*tensors), compile(program)(*tensors))


def test_kernels_that_look_up_the_same_index_among_swapped_operands_do_not_share_their_code(compile):
    def program(x, y, table):
        first = table.gather(0, x).sort().values
        second = ((y - x) + first.gather(0, x)).sort().values
        return ((x - y) + second.gather(0, x)).sort().values

    operands = *torch.randint(50, (2, 50)).unbind(), torch.randn(50)
    assert_same(program(*operands), compile(program)(*operands))
