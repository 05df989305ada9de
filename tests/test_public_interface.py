"""The public interface. What release 0.1.0 had must stay for ever, and a new name must be added here on purpose.

`released/` holds files exactly as commit 435841d, which is that release, wrote them. They contained no path.
"""

import dataclasses
import functools
import inspect
import json
import math
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import mutsafe_backend
from benchmarks import __main__ as benchmark
from benchmarks import report as benchmark_report
from mutsafe_backend import audit, explain
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.options import MODES, TARGETS, parse_options
from mutsafe_backend.runtime.cache import configured_directory

from .support import ramp
from .support.plans import kernels

RELEASED = Path(__file__).with_name("released")

BASES = {
    "MutsafeError": ["RuntimeError"],
    "OptionError": ["MutsafeError", "ValueError"],
    "DecompositionError": ["MutsafeError"],
    "MismatchError": ["MutsafeError"],
    "MutationError": ["MutsafeError"],
    "PlanError": ["MutsafeError"],
    "ToolchainError": ["MutsafeError"],
    "UnsupportedError": ["MutsafeError"],
    "MutsafeWarning": ["UserWarning"],
}
DEFAULTS = {"target": "auto", "strict": False, "decompositions": {}, "autotune": False, "verify": 0, "dump_dir": None}
NEW_DEFAULTS = {"cudagraphs": False}
# The keys of `to_dict()`, and those of the entries of each list in it, with their types.
KEYS = {
    "report": {"function": str, "halves": list, "uncompiled": list, "notes": list},
    "uncompiled": {"kind": str, "reason": str, "source": str},
    "halves": {"graph": int, "kind": str}
    | dict.fromkeys(["steps", "in_place", "copies", "saved", "unfused", "buffers"], list),
    "steps": {"kind": str, "name": str, "operators": list, "sources": list, "code": str},
    "in_place": {"target": str, "step": int, "source": str},
    "copies": {"kind": str, "tensor": str, "bytes": int, "step": int | None, "reason": str, "source": str},
    "saved": {"name": str, "dtype": str, "shape": list, "bytes": int, "is_input": bool, "source": str},
    "unfused": {"producer": str, "consumer": str, "reason": str, "source": str},
    "buffers": {"name": str, "role": str, "bytes": int, "reads": list, "writes": list},
}
NEW_KEYS = {
    "report": {"profile": list, "uncompiled_seconds": float | None},
    "halves": {"cuda_graph": dict | None},
    "steps": {"reason": str},
    "unfused": {"advice": str, "between": int | None},
    "profile": {"half": int, "step": int, "runs": int, "seconds": float, "bytes": int, "bandwidth": float | None}
    | dict.fromkeys(["reads", "writes", "inner_copies"], list),
}


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in DEFAULTS | NEW_DEFAULTS:
        monkeypatch.delenv(f"MUTSAFE_{name.upper()}", raising=False)


def parameters_of(function):
    return ", ".join(
        str(each.replace(annotation=each.empty)) for each in inspect.signature(function).parameters.values()
    )


def public_names(item):
    return {name for name in dir(item) if not name.startswith("_")}


def test_the_exported_names():
    assert set(mutsafe_backend.__all__) == set(dir(mutsafe_backend)) == {"audit", "explain", "__version__", *BASES}
    assert re.fullmatch(r"\d+\.\d+\.\d+\S*", mutsafe_backend.__version__)
    assert not hasattr(mutsafe_backend, "verify")


def test_the_signatures():
    assert parameters_of(audit) == "fn, backend='mutsafe', order=1, dynamic=None, fullgraph=False, **options"
    assert parameters_of(explain) == "fn, dynamic=None, fullgraph=False, **options"
    assert parameters_of(audit(abs)) == parameters_of(explain(abs)) == "*args, **kwargs"


def test_the_entry_point_that_installed_copies_name():
    backend = torch._dynamo.lookup_backend("mutsafe")
    assert (backend.__module__, backend.__name__) == ("mutsafe_backend.backend", "mutsafe")


def test_the_error_hierarchy():
    assert {name: [base.__name__ for base in getattr(mutsafe_backend, name).__bases__] for name in BASES} == BASES
    assert str(mutsafe_backend.PlanError("why")) == "PlanError: why"


def test_the_options_and_their_defaults():
    assert dataclasses.asdict(parse_options(None, None)) == DEFAULTS | NEW_DEFAULTS
    assert parse_options(None, DEFAULTS | NEW_DEFAULTS) == parse_options(None, None)
    assert set(TARGETS) == {"auto", "c", "triton", "aten"}
    assert set(MODES) == {"default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"}


def test_the_variables_of_the_options(monkeypatch, tmp_path):
    texts = {"TARGET": "c", "STRICT": "1", "AUTOTUNE": "on", "CUDAGRAPHS": "yes", "VERIFY": "all", "DUMP_DIR": tmp_path}
    for name, text in texts.items():
        monkeypatch.setenv(f"MUTSAFE_{name}", str(text))
    expected = {"target": "c", "strict": True, "autotune": True, "cudagraphs": True, "verify": math.inf}
    assert dataclasses.asdict(parse_options(None, None)) == DEFAULTS | expected | {"dump_dir": tmp_path}


def test_the_variables_of_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MUTSAFE_CACHE_DIR", str(tmp_path / "chosen"))
    assert configured_directory() == tmp_path / "chosen"
    monkeypatch.delenv("MUTSAFE_CACHE_DIR")
    assert configured_directory() == tmp_path / "mutsafe"


def test_the_variable_of_the_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"ToolchainError.*no-such-compiler"):
        torch.compile(lambda x: x + 1, backend="mutsafe", options={"target": "c", "strict": True})(ramp(2))


def step(history, weight):
    history[1:] = history[:-1].flip(0)
    loss = (history @ weight).tanh().mean()
    torch._dynamo.graph_break()
    return loss


def test_the_report(tmp_path):
    report = explain(step, strict=True)(ramp(40, 36), ramp(36, 38).requires_grad_())
    assert public_names(report) == {"to_dict", "write_html", "profile"} and parameters_of(report.write_html) == "path"
    assert report.to_dict()["profile"] is None and public_names(report.profile()) == set()
    data = json.loads(json.dumps(report.to_dict()))
    entries = {"report": [data], "halves": data["halves"], "uncompiled": data["uncompiled"], "profile": data["profile"]}
    entries |= {level: [each for half in data["halves"] for each in half[level]] for level in KEYS.keys() - entries}
    for level in KEYS | NEW_KEYS:
        types = KEYS.get(level, {}) | NEW_KEYS.get(level, {})
        assert entries[level], f"the program gives no {level}"
        for entry in entries[level]:
            assert entry.keys() == types.keys() and all(isinstance(entry[key], types[key]) for key in types), level
    assert [half["kind"] for half in data["halves"]] == ["forward", "backward"]
    assert {"kernel", "call"} <= {each["kind"] for each in entries["steps"]} <= {"kernel", "call", "copy"}
    assert {each["role"] for each in entries["buffers"]} == {"input", "output", "temporary"}
    assert re.fullmatch(rf"{re.escape(__file__)}:\d+: history\[1:\] = .*", entries["in_place"][0]["source"])
    report.write_html(tmp_path / "report.html")
    assert "history[1:] = history[:-1].flip(0)" in (tmp_path / "report.html").read_text("utf-8")


def test_the_verdict():
    def negating(graph, inputs):
        return lambda *args: [-result for result in graph(*args)]

    with recording() as graphs:
        right = audit(lambda x: x * 2, strict=True)(ramp(3))
    wrong = audit(lambda x: x * 2, negating)(ramp(3))
    assert right.ok is True and right and kernels(graphs)
    assert wrong.ok is False and not wrong and public_names(wrong) == {"ok"}


def flags_in(text):
    return set(re.findall(r"--[a-z-]+", text.partition("options:")[2]))


def test_the_self_test_command(monkeypatch, capsys):
    def printed(flag):
        monkeypatch.setattr(sys, "argv", ["mutsafe_backend", flag])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_module("mutsafe_backend", run_name="__main__")
        return capsys.readouterr().out

    assert printed("--version") == f"mutsafe {mutsafe_backend.__version__}\n"
    assert flags_in(printed("--help")) == {"--help", "--version"}


def test_the_flags_of_the_benchmark(monkeypatch, capsys):
    def parsed(line):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *line.split()])
        return vars(benchmark._parse_arguments())

    assert parsed("") == {
        **{"device": "cpu", "dtype": "float32", "scale": "cpu", "only": "", "rounds": 15, "first_calls": True},
        **{"out": Path("build/benchmark"), "compare": None, "tolerance": 0.2},
    }
    line = "--device cpu --dtype bfloat16 --scale tiny --only ema --rounds 3 --no-first-calls --out a --compare b"
    assert parsed(f"{line} --tolerance 0.5") == {
        **{"device": "cpu", "dtype": "bfloat16", "scale": "tiny", "only": "ema", "rounds": 3, "first_calls": False},
        **{"out": Path("a"), "compare": Path("b"), "tolerance": 0.5},
    }
    with pytest.raises(SystemExit, match="0"):
        parsed("--help")
    assert re.findall(r"\{(.*?)\}", capsys.readouterr().out)[:3] == ["cpu,cuda", "float32,bfloat16", "tiny,cpu,gpu"]


@pytest.mark.parametrize("slowdown", [1, 2])
def test_the_benchmark_reads_and_writes_a_released_results_file(monkeypatch, tmp_path, capsys, slowdown):
    released, now = (json.loads((RELEASED / "results.json").read_text()) for _ in range(2))
    now["workloads"]["stencil"]["eager"]["time_over_mutsafe"] /= slowdown
    monkeypatch.setattr(benchmark, "_measure", lambda workload, *_: now["workloads"][workload.name])
    monkeypatch.setattr(benchmark, "in_new_process", lambda *_: released["copy_bandwidth"])
    monkeypatch.setattr(benchmark_report, "draw_chart", lambda *_: None)  # Matplotlib is no requirement of the tests.
    flags = ["--only", "^stencil$", "--out", str(tmp_path), "--compare", str(RELEASED / "results.json")]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *flags])
    assert benchmark.main() == (slowdown > 1)
    assert ("eager's speed, was" in capsys.readouterr().out) == (slowdown > 1)
    assert json.loads((tmp_path / "results.json").read_text()) | {"machine": released["machine"]} == now
    assert benchmark_report.markdown(released).count("| stencil |") == 3  # Time, memory and first calls.


def test_the_benchmark_measures_all_that_a_released_results_file_holds(monkeypatch):
    """Eager stands in for Inductor, which takes long to compile, and no time is looked at."""
    released = json.loads((RELEASED / "results.json").read_text())["workloads"]["stencil"]
    compiled = benchmark.measure.compiled
    monkeypatch.setattr(
        benchmark.measure, "compiled", lambda case, name: compiled(case, name.replace("inductor", "eager"))
    )
    monkeypatch.setattr(benchmark.measure, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(benchmark, "in_new_process", lambda setting, environment, function, *args: function(*args))
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--rounds", "2"])
    setting = benchmark.Setting("cpu", torch.float32, "tiny")
    entry = benchmark._measure(benchmark.WORKLOADS["stencil"], setting, benchmark._parse_arguments())
    assert entry["group"] == released.pop("group") and entry["mutsafe"]["matches_eager"]
    assert {backend: found.keys() - entry[backend].keys() for backend, found in released.items()} == {
        backend: set() for backend in ("eager", "inductor", "mutsafe", "aot_eager")
    }


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_released_reproducer_gives_the_right_verdict(tmp_path, capsys, request, is_mended):
    """The script holds a wrong decomposition of `silu`, and must exit with 0 once that is mended."""
    text = (RELEASED / "reproduce.py").read_text("utf-8")
    (tmp_path / "reproduce.py").write_text(text.replace("x * 1.25", "x") if is_mended else text, "utf-8")
    shutil.copy(RELEASED / "data.pt", tmp_path)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    with recording() as graphs, pytest.raises(SystemExit) as exit:
        runpy.run_path(str(tmp_path / "reproduce.py"), run_name="__main__")
    found = "matches eager" if is_mended else "result[0] differs in 6 of 6 elements: at [0, 0] eager has 0.68429"
    assert exit.value.code == (not is_mended) and found in capsys.readouterr().out and kernels(graphs)
