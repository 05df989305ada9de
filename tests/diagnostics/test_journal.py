"""`dump_dir` and the log."""

import logging
import re

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

from mutsafe_backend import backend
from mutsafe_backend.diagnostics import journal

from ..support import mixed


def run(options, **more):
    x = mixed(40, 36).requires_grad_()
    torch.compile(lambda x: (x @ x.T).sin(), backend="mutsafe", options=options | more)(x).sum().backward()


def test_every_stage_of_forward_and_backward_is_written(options, tmp_path):
    run(options, dump_dir=tmp_path / "new" / "folder")
    (graph,) = (tmp_path / "new" / "folder").iterdir()
    assert ".sin()" in (graph / "01-captured.py").read_text()
    for kind, operator in (("forward", "sin"), ("backward", "cos")):
        files = sorted(path for path in (graph / kind).iterdir() if not re.match(r"\d+-(\d|schedule)", path.name))
        stages = ["03-partitioned", "04-decomposed", "06-lowered", "07-fused", "08-plan", "10-kernel", "10-launcher"]
        assert sorted({"-".join(path.stem.split("-")[:2]) for path in files}) == stages
        assert sum(operator in path.read_text() for path in files[:-1]) >= len(stages) - 1
        assert files[-2].suffix == (".py" if options["target"] == "triton" else ".c")


def in_order(path):
    return path.parent.name, *map(int, path.name.split("-")[:2])


def test_every_pass_and_every_rewrite_is_written(options, tmp_path):
    x = torch.randn(300, 40, requires_grad=True)
    compiled = torch.compile(
        lambda x: x.cumsum(1).softmax(1), backend="mutsafe", options=options | {"dump_dir": tmp_path}
    )
    compiled(x).sum().backward()
    files = (path for path in tmp_path.glob("*/[bj]*/0*") if re.match(r"\d+-\d", path.name))
    passes = {path.stem.split("-")[2]: path.read_text() for path in sorted(files, key=in_order)}
    assert list(passes) == [
        "fuse_attention",
        *("choose_onednn", "inline", "merge_updates", "privatize_scatters", "simplify", "skip_masked_tiles"),
        *("reverse_scans", "expand_moments", "unroll_reductions", "hoist_invariants", "split_reductions"),
        "order_writes",
        *("assign_storage", "batch_launches", "place_lifetimes"),
        *("traced", "merge_common_subexpressions", "prefer_channels_last", "expose_rematerialization"),
    ]
    assert passes["inline"] != passes["reverse_scans"]
    assert "allocate" in passes["place_lifetimes"] and "allocate" not in passes["batch_launches"]
    (schedules,) = (path.read_text() for path in tmp_path.glob("*/forward/10-schedule-*"))
    rewrites = re.findall(r"^# (\w+)$", schedules, re.MULTILINE)
    assert rewrites[0] == "plain_loops" and "into running0 by add" in schedules
    assert ("persist_columns" if options["target"] == "triton" else "distribute_scans") in rewrites


def test_an_earlier_dump_is_kept(options, tmp_path, monkeypatch):
    (tmp_path / "graph0").mkdir()
    monkeypatch.setattr(journal, "_numbers", iter([0]))
    run(options, dump_dir=str(tmp_path))
    assert {path.name: any(path.iterdir()) for path in tmp_path.iterdir()} == {"graph0": False, "graph0-2": True}


def test_a_failure_leaves_the_stages_before_it(options, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "check_plan", lambda plan: "a fault")
    with pytest.raises(BackendCompilerFailed, match="PlanError: a fault"):
        run(options, dump_dir=tmp_path)
    assert max(path.name for path in tmp_path.glob("*/forward/*")) == "08-3-place_lifetimes.txt"


def test_a_file_is_no_directory(options, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(BackendCompilerFailed, match=r"OptionError: option 'dump_dir' cannot be used: .*taken"):
        run(options, dump_dir=tmp_path / "taken")


@pytest.mark.parametrize(("patience", "stages"), [(1e9, []), (0, ["4", "6", "7", "9", "10"] * 2)])
def test_only_a_long_compilation_reports_its_stages(options, caplog, monkeypatch, kernels_run, patience, stages):
    monkeypatch.setattr(journal, "PATIENCE", patience)
    with caplog.at_level(logging.INFO, "mutsafe_backend"):
        run(options)
    assert re.findall(r"\(stage (\d+) of 10\)", caplog.text) == stages
    assert re.search(r"graph \d+ forward: compiled in \S+ s to \d kernels?, 1 call, 0 copies", caplog.text)


def test_nothing_is_logged_unasked(options, caplog, kernels_run):
    run(options)
    assert [record for record in caplog.records if record.name == "mutsafe_backend"] == []
