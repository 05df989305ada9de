"""The package works once it is installed somewhere else than its checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys, torch
def shift(x):
    x[1:] = x[:-1].clone()
x = torch.arange(4.0)
torch.compile(shift, backend="mutsafe", options={"target": "c", "strict": True})(x)
print(x.tolist(), sys.modules["mutsafe_backend"].__file__)
"""


def run(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_installed_from_a_git_url_by_way_of_a_wheel(tmp_path):
    source, wheels, site = tmp_path / "source", tmp_path / "wheels", tmp_path / "site"
    shutil.copytree(ROOT / "mutsafe_backend", source / "mutsafe_backend", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "_mutsafe_accelerate.py"):
        shutil.copy(ROOT / name, source)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Add the package")):
        run("git", *command, cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", wheels, f"git+{source.as_uri()}")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *wheels.glob("mutsafe_backend-*.whl"))

    printed = run(sys.executable, "-c", PROGRAM, cwd=wheels, env=os.environ | {"PYTHONPATH": str(site)})
    assert printed.strip() == f"[0.0, 0.0, 1.0, 2.0] {site / 'mutsafe_backend' / '__init__.py'}"
