"""A write that would spoil a read gets the smallest copy that cures it, with its reason."""

import pytest
import torch

from mutsafe_backend import MutsafeWarning, PlanError, backend
from mutsafe_backend.bufferize import storage
from mutsafe_backend.diagnostics.record import recording
from tests.support import assert_same, ramp
from tests.support.plans import copies, kernels


def shift(x):
    x[3:] = x[:-3].clone()  # So far that a ring of rows would save little.


def flip_of_a_part(x):
    x[:, :24] = x[:, :24].flip(0)


def transpose_of_a_corner(x):
    x[:8, :8] = x[:8, :8].t().clone()


def swap_of_rows(x):
    first = x[0].clone()
    x[0] = x[1]
    x[1] = first


def old_row_needed_after_its_successor(x):
    old = x[2].clone()
    x[2] *= 2
    return old * (x @ x.t()).sum()


def old_row_that_can_be_read_earlier(x):
    old = x[2].clone()
    x[2] *= 2
    return old + 1


def disjoint_halves(x):
    x[:8] = x[8:] * 2


def interleaved_columns(x):
    x[:, ::2] = x[:, 1::2] + 1


@pytest.mark.parametrize(
    ("program", "elements", "reason"),
    [
        (shift, 13 * 32, "that it also overwrites"),
        (flip_of_a_part, 16 * 24, "that it also overwrites"),
        (transpose_of_a_corner, 8 * 8, "that it also overwrites"),
        (swap_of_rows, 32, "needs elements of"),
        (old_row_needed_after_its_successor, 32, "needs elements of"),
        (old_row_that_can_be_read_earlier, 0, ""),
        (disjoint_halves, 0, ""),
        (interleaved_columns, 0, ""),
    ],
)
def test_smallest_copy(program, elements, reason, compile):
    theirs, ours = ramp(16, 32), ramp(16, 32)
    with recording() as compilations:
        assert_same((program(theirs), theirs), (compile(program)(ours), ours))
    assert kernels(compilations)
    assert sum(size for size, _ in copies(compilations)) == 4 * elements
    assert all(reason in why for _, why in copies(compilations))


def test_a_write_that_autograd_tracks_is_recorded_as_copied_back(compile):
    def scale(x):
        x[0] *= 2
        return x.sum()

    with recording() as compilations:
        compile(scale)(ramp(4, 4).requires_grad_() * 1)
    ((position, line),) = compilations[0].aot_graph.copied_back
    assert position == 0 and "x[0] *= 2" in line


@pytest.fixture
def reckless_planner(monkeypatch):
    """Stages 7 and 8 without their notion of a race."""
    monkeypatch.setattr(storage, "races", lambda *_: False)
    for module in ("hazards", "lag"):
        monkeypatch.setattr(f"mutsafe_backend.fusion.{module}.races", lambda *_: False)


def test_a_rejected_plan_gives_way_to_copying_everything(reckless_planner, compile):
    theirs, ours = ramp(16, 32), ramp(16, 32)
    shift(theirs)
    with pytest.warns(MutsafeWarning, match="PlanError"), recording() as compilations:
        compile(shift, options={"strict": False})(ours)
    assert_same(theirs, ours)
    assert kernels(compilations) and all("copies everything" in why for _, why in copies(compilations))


def test_strict_names_the_read_and_the_write_of_a_rejected_plan(reckless_planner, compile):
    x = ramp(16, 32)
    with pytest.raises(Exception, match=r"the read of .*test_hazards.py:\d+.* write of .*x\[3:\] = x") as caught:
        compile(shift)(x)
    assert isinstance(caught.value.inner_exception, PlanError)
    assert_same(ramp(16, 32), x)


def test_the_plan_that_copies_everything_is_checked_too(monkeypatch, compile):
    monkeypatch.setattr(backend, "check_plan", lambda plan: "no plan is good enough")
    with pytest.warns(MutsafeWarning), pytest.raises(Exception, match="PlanError: no plan is good enough"):
        compile(shift, options={"strict": False})(ramp(16, 32))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("width", [1, 3, 64])
def test_repeated_indices_accumulate_in_eagers_order_on_any_number_of_threads(width, deterministic, compile):
    def accumulate(totals, rows, values):
        return totals.index_add_(0, rows, values * 2)

    rows, values = torch.randint(50, (40_000,)), torch.randn(40_000, width)
    expected = torch.zeros(50, width)
    for row in range(50):
        expected[row] = torch.from_numpy((values[rows == row] * 2).numpy().cumsum(0)[-1])
    compiled, threads = compile(accumulate), torch.get_num_threads()
    try:
        for count in (1, 3, 4):
            torch.set_num_threads(count)
            assert torch.equal(compiled(torch.zeros(50, width), rows, values), expected)
    finally:
        torch.set_num_threads(threads)
