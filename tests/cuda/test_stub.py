"""Runs this folder's tests of CUDA tensors under the stub, which a process must load as it starts."""

import subprocess
import sys
from pathlib import Path

import pytest

from . import stub


@pytest.mark.skipif(stub.is_active() or bool(stub.obstacle()), reason=stub.obstacle() or "this is that run")
@pytest.mark.parametrize("name", ["test_dispatch.py", "test_captures.py", "test_report.py"])
def test_under_the_stub(name):
    command = [sys.executable, "-m", "pytest", "-qrs", "--no-values", "--tb=short", Path(__file__).with_name(name)]
    with stub.environment() as variables:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    skips = [line for line in done.stdout.splitlines() if "SKIPPED" in line and "another version of torch" not in line]
    assert done.returncode == 0 and not skips, done.stdout[-8000:] + done.stderr[-2000:]
