"""Every script in examples/ runs, compiles kernels, and prints what it promises."""

import importlib.util
import runpy
import sys
from pathlib import Path

import pytest

from mutsafe_backend.diagnostics.record import recording

EXAMPLES = Path(__file__).parents[1] / "examples"

PROMISES = {
    "train.py": ["The losses match."],
    "physics_informed.py": ["The losses match"],
    "simulation.py": ["The fields match", "#%"],
    "generate.py": ["0 copies", "written in place", "self.keys", "self.values"],
    "custom_operator.py": ["averages: [[1.0, 1.0, 1.0], [1.5, 2.5, 3.5]]", "written in place: True"],
    "custom_decomposition.py": ["2 kernels, 1 call", "1 kernel, 0 calls"],
    "audit_backends.py": ["shift under mutsafe matches eager", "rescale under mutsafe matches eager"],
    "show_triton.py": ["1 kernel, 0 calls, 0 copies", "tl.store("],
}
# Inductor takes long to start, and has a test of its own in diagnostics/.
ARGUMENTS = {"audit_backends.py": ["mutsafe"], "simulation.py": ["field.pgm", "300"]}


def test_every_example_is_listed():
    assert {path.name for path in EXAMPLES.glob("*.py")} == set(PROMISES)


@pytest.mark.parametrize("name", PROMISES)
def test_example(name, monkeypatch, capsys, tmp_path):
    if "triton" in name and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUTSAFE_STRICT", "1")
    monkeypatch.setattr(sys, "argv", [name, *ARGUMENTS.get(name, ())])
    with recording() as compilations:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert any(compilation.launcher.kernel_sources for compilation in compilations)
    printed = capsys.readouterr().out
    assert [promise for promise in PROMISES[name] if promise not in printed] == [], printed
