"""The rewrites that both targets share: named offsets and online softmax."""

import math

import pytest
import torch

from mutsafe_backend.diagnostics.record import recording
from tests.support import assert_same


@pytest.fixture(autouse=True)
def needs_kernels(target):
    if target == "aten":
        pytest.skip("needs generated kernels")


def stack(x):
    return torch.stack([x[row] * 2 for row in range(40)], 1)


def recurrence(x):
    for row in range(1, 40):
        x[row] += 0.5 * x[row - 1]
    return x


def sweep_backwards(x):
    for column in reversed(range(39)):
        x[:, column] -= x[:, column + 1].tanh()
    return x


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", [stack, recurrence, sweep_backwards])
def test_pieces_that_differ_in_their_offsets_share_a_function(program, dynamic, compile):
    compiled = compile(program, dynamic=dynamic)
    with recording() as compilations:
        for sizes in ((40, 44), (45, 41))[: 1 + dynamic]:
            x = torch.randn(sizes)
            assert_same(program(x.clone()), compiled(x))
    sources = compilations[0].launcher.kernel_sources.values()
    assert len(sources) >= 39 and len(set(sources)) <= 3


def test_a_row_beyond_the_cache_gets_an_online_softmax(compile, tmp_path, target):
    x = torch.randn(8, 300_000) * 10 if target != "triton" else torch.randn(128, 30_000) * 10
    x[0, :5000], x[1], x[2, -1], x[3, 7], x[4] = -math.inf, -math.inf, math.inf, math.nan, torch.arange(x.size(1)) / 9
    assert_same(x.log_softmax(1), compile(lambda x: x.log_softmax(1), options={"dump_dir": tmp_path})(x))
    assert any("# online_softmax" in path.read_text() for path in tmp_path.rglob("10-schedule-*"))
