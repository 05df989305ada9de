"""The benchmark's command and its comparison with eager, without timing anything."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import measure, report


def test_a_workload_that_raises_costs_only_itself(monkeypatch, tmp_path, capsys):
    released = json.loads((Path(__file__).parents[1] / "docs/benchmarks.json").read_text())["workloads"]

    def measured(workload, *_):
        if workload.name == "ema":
            raise RuntimeError("out of memory")
        return released[workload.name]

    monkeypatch.setattr(command, "_measure", measured)
    monkeypatch.setattr(command, "in_new_process", lambda *_: 1e10)
    monkeypatch.setattr(report, "draw_chart", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--only", "^(ema|stencil)$", "--out", str(tmp_path)])
    assert command.main() == 1
    run = json.loads((tmp_path / "results.json").read_text())
    assert list(run["workloads"]) == ["stencil"] and "out of memory" in run["failures"]["ema"]
    assert "ema: could not be measured" in capsys.readouterr().out


def test_an_error_is_relative_and_a_nan_is_the_largest():
    expected = [torch.ones(4), torch.full((4,), 2.0)]
    assert measure.largest_error(expected, expected) == 0
    assert 0.49 < measure.largest_error(expected, [expected[0], expected[1] / 2]) <= 0.5
    assert measure.largest_error(expected, [expected[0], expected[1] * math.nan]) == math.inf


def distrusts_the_pool():
    from mutsafe_backend.runtime.forks import MAY_HAVE_DEAD_POOL

    return MAY_HAVE_DEAD_POOL


def test_kernels_are_timed_on_the_threads_that_a_user_has():
    pytest.importorskip("torchvision")
    script = (
        "from benchmarks.processes import Setting, in_new_process\n"
        f"from {__name__} import distrusts_the_pool\n"
        "raise SystemExit(in_new_process(Setting(), {}, distrusts_the_pool))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
