"""The command's supervision and reports, on parts that need neither torch nor a GPU."""

import json
import os
import textwrap

import pytest

from . import table
from .__main__ import main
from .parts import Part
from .workloads import BACKENDS

_MODULE = """
import importlib.metadata, json, os, signal, time
from tests.gpu.results import Outcome
from tests.gpu.worker import Worker

def serve(connection):
    worker = Worker(connection)
    def run(name):
{body}
        return Outcome("passed")
    worker.serve({names!r}, run)
"""


@pytest.fixture
def part(tmp_path, monkeypatch):
    """Makes a part whose cases run `body`."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def make(name, names, body="pass", patience=60, **keywords):
        source = _MODULE.format(names=names.split(), body=textwrap.indent(textwrap.dedent(body), " " * 8))
        (tmp_path / f"part_{name}.py").write_text(source)
        return Part(name, f"part_{name}", share=1, patience=patience, **keywords)

    return make


@pytest.fixture
def run(tmp_path):
    """Gives the exit status, results.json, failures.txt and table.txt."""

    def run(parts, *arguments):
        status = main(["--out", str(out := tmp_path / "out"), "--jobs", "4", *arguments], parts)
        assert sorted(os.listdir(out)) == ["failures.txt", "results.json", "table.txt"]
        results = json.loads((out / "results.json").read_text())
        assert results["exit_status"] == status
        return status, results["parts"], (out / "failures.txt").read_text(), (out / "table.txt").read_text()

    return run


def _statuses(part):
    return {name: case["status"] for name, case in part["cases"].items()}


def test_an_exception_a_crash_and_a_hang_each_cost_one_case(part, run):
    body = """
        print("last words of", name)
        if name == "raises": raise ValueError("the cause")
        if name == "crashes": os.kill(os.getpid(), signal.SIGSEGV)
        if name == "hangs": time.sleep(600)
    """
    unable = Part("unable", "no_such_module", share=1, patience=60)
    parts = [part("bad", "raises crashes hangs fine", body, patience=6), part("good", "a b"), unable]
    status, found, failures, _ = run(parts)
    assert status == 1
    assert [each["status"] for each in found.values()] == ["failed", "passed", "failed"]
    assert _statuses(found["bad"]) == {"raises": "failed", "crashes": "failed", "hangs": "failed", "fine": "passed"}
    for evidence in ("ValueError: the cause", "Segmentation fault", "last words of crashes", "no_such_module"):
        assert evidence in failures
    assert "--parts bad --only '^hangs$'" in failures and " in run\n" in failures.partition("hung: no answer")[2]


def test_a_part_cut_by_the_deadline_is_not_passed_and_leaves_time_for_the_next(part, run):
    slow = part("slow", "quick endless never", "if name == 'endless': time.sleep(600)")
    status, found, _, text = run([slow, part("next", "a")], "--minutes", "0.2", "--jobs", "1")
    assert status == 1 and "cut short" in text and "NOT PASSED" in text
    assert (found["slow"]["status"], found["slow"]["passed"], found["slow"]["chosen"]) == ("cut short", 1, 3)
    assert found["slow"]["cut_short"] == ["endless"] and found["next"]["status"] == "passed"


def test_timed_cases_run_last_and_alone_and_results_are_saved_meanwhile(part, run):
    body = """
        worker.wait_until_alone()
        start = time.monotonic()
        time.sleep(1.5)
        saved = json.loads((worker.settings.out / "results.json").read_text())
        assert saved["parts"]["other"]["passed"] == 1 and saved["exit_status"] is None
        return Outcome("passed", data={"span": [start, time.monotonic()]})
    """
    status, found, failures, _ = run([part("timed", "a b", body, isolated=True), part("other", "c", "time.sleep(1)")])
    assert status == 0, failures
    first, second = sorted(case["data"]["span"] for case in found["timed"]["cases"].values())
    assert first[1] <= second[0]


def test_workers_find_the_backend_in_metadata_of_their_own_and_a_partial_run_says_so(part, run):
    body = """
        (entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="mutsafe")
        assert any(each.version for each in importlib.metadata.distributions(path=[os.environ["TMPDIR"] + "/metadata"]))
    """
    status, found, failures, text = run(
        [part("some", "a1 a2 a3 a4 b", body)], "--only", "a", "--cases", "2", "--no-values"
    )
    assert status == 0, failures
    assert list(found["some"]["cases"]) == ["a1", "a3"]
    assert "passed in part" in text and "NOT COMPARED" in text


@pytest.mark.parametrize("arguments", [[], ["--only", "no such case"]], ids=["all skipped", "none chosen"])
def test_a_run_in_which_nothing_passes_has_not_passed(part, run, arguments):
    assert run([part("idle", "a", "return Outcome('skipped')")], *arguments)[0] == 1


@pytest.mark.parametrize("is_stub", [False, True])
def test_each_workload_is_held_to_its_own_target_on_a_real_gpu(is_stub):
    def timed(*ratios):
        return {"data": {"backends": {b: {"time_over_mutsafe": ratio} for b, ratio in zip(BACKENDS, ratios)}}}

    ahead_without_graphs = timed(2, 1.05, 0.2, 1, 0.3)
    cases = dict.fromkeys(["llama_decode", "stencil", "cross_entropy"], ahead_without_graphs)
    settings = {"device": "cuda", "scale": "gpu"}
    run = {"machine": {"is_stub": is_stub}, "settings": settings, "parts": {"timings": {"cases": cases}}}
    assert table.missed_targets(run) == ([] if is_stub else ["llama_decode", "stencil"])
