"""`TORCH_LOGS=output_code` and `TORCH_TRACE`, which torch reads as it starts."""

import json
import os
import subprocess
import sys

import pytest

from mutsafe_backend.diagnostics.torch_logs import torch_logs_are_on

PROGRAM = """
import torch
from mutsafe_backend.diagnostics.torch_logs import torch_logs_are_on
assert torch_logs_are_on()
x = torch.ones(4, requires_grad=True)
torch.compile(lambda x: x.sin(), backend="mutsafe", options={"strict": True})(x).sum().backward()
assert torch.allclose(x.grad, x.cos())
"""


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """What the program prints, and its trace."""
    folder = tmp_path_factory.mktemp("trace")
    environment = os.environ | {"TORCH_LOGS": "output_code", "TORCH_TRACE": str(folder)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (trace,) = folder.iterdir()
    return done.stderr, trace.read_text("utf-8")


def test_output_code_has_the_kernels_and_the_launcher(logs):
    forward, backward = logs[0].split("Output code of graph 0, ")[1:]
    assert forward.startswith("forward:") and "fused_sin(" in forward and "def run(inputs):" in forward
    assert backward.startswith("backward:") and "fused_cos_mul(" in backward and "[__output_code]" in backward


def test_the_trace_has_each_stage_under_its_frame(logs):
    records = [json.loads(line.partition("] ")[2]) for line in logs[1].splitlines() if '"mutsafe-' in line]
    stages = ["03-partitioned", "04-decomposed", "06-lowered", "07-fused", "08-plan", "10-launcher", "10-kernels"]
    names = [f"mutsafe-{kind}-{stage}" for kind in ("forward", "backward") for stage in stages]
    assert [each["artifact"]["name"] for each in records] == names
    assert all(each["frame_id"] == 0 and each["has_payload"] for each in records) and "fused_cos_mul(" in logs[1]


def test_both_are_off_unasked():
    assert not torch_logs_are_on()
