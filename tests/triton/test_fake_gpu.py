"""Fake CUDA tensors through all ten stages, and a slice of the report on the workloads' binaries."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.triton_plans import without_running
from mutsafe_backend.compat.fakes import FakeTensorMode
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Invoke, Launch
from tests.support import Compiler


def test_fake_cuda_tensors_take_an_inference_graph_through_every_stage():
    from benchmarks.triton_binaries import inspect
    from mutsafe_backend.codegen.triton import emit

    def layer(x, weight, cache, position, scale):
        hidden = F.gelu(F.layer_norm(x, x.shape[-1:]) @ weight) * scale
        cache.index_copy_(0, position, hidden)
        return hidden.softmax(-1)

    with FakeTensorMode(), without_running(), recording() as halves:
        x, weight, cache = (torch.empty(rows, 1024, device="cuda", dtype=torch.bfloat16) for rows in (64, 1024, 4096))
        position, scale = torch.empty(64, device="cuda", dtype=torch.int64), torch.empty(())
        Compiler(strict=True)(layer, fullgraph=True)(x, weight, cache, position, scale)
    (half,) = halves
    calls = [step.call.origin.operator for step in half.plan.steps if isinstance(step, Invoke)]
    kernels = [step.kernel for step in half.plan.steps if isinstance(step, Launch)]
    assert len(calls) == 2 and "aten.mm.default" in calls  # The other reads the CPU's scalar.
    assert len(kernels) >= 3 and all(kernel.device.type == "cuda" for kernel in kernels)
    assert all("@triton.jit" in half.launcher.kernel_sources[kernel] for kernel in kernels)
    facts = [inspect(emit([[kernel]])[0].launch.kernels[0], "sm_90") for kernel in kernels]
    assert {(each.spilled_bytes, each.width or 128) for each in facts} == {(0, 128)}


@pytest.mark.parametrize(
    "arguments",
    [
        ["--only", "^layer_norm", "--dtype", "bfloat16"],
        ["--only", "memory-bound", "--dtype", "float32", "--architecture", "sm_90"],
    ],
    ids=["every architecture", "every memory-bound block"],
)
def test_a_slice_of_the_report_meets_its_targets(capsys, arguments):
    from benchmarks.triton_report import main

    status = main(arguments)
    assert status == 0, capsys.readouterr().out
    assert "layer_norm in " in capsys.readouterr().out


def test_the_report_notices_spills_narrow_accesses_and_needless_traffic(monkeypatch, capsys):
    from benchmarks import triton_report
    from benchmarks.workloads import MEMORY_BOUND, Case, Workload
    from mutsafe_backend.codegen.triton import blocks, kernel

    def wasteful(setting):
        x = setting.randn(1024, 16384)
        return Case(lambda x: x.softmax(-1), [x], least_bytes=x.nbytes)

    monkeypatch.setattr(triton_report, "WORKLOADS", {"wasteful": Workload("wasteful", MEMORY_BOUND, wasteful)})
    monkeypatch.setattr(blocks, "choose", lambda *_: blocks.Blocks(4, 16384, 32))
    monkeypatch.setattr(kernel, "VECTOR_BYTES", 8)
    assert triton_report.main(["--dtype", "float32", "--architecture", "sm_90"]) == 1
    report = capsys.readouterr().out
    assert "spills" in report and "64 bits at a time" in report and "moves 2.00 times the least" in report


def test_a_kernel_that_would_spill_a_little_gets_more_registers():
    from benchmarks.triton_report import examine
    from benchmarks.workloads import MEMORY_BOUND, Case, Workload

    def classifier(setting):
        scores, bias = setting.randn(8192, 32000).requires_grad_(), setting.randn(32000).requires_grad_()
        classes = setting.indices(32000, 8192)
        return Case(lambda x, b, y: F.cross_entropy(x + b, y), [scores, bias, classes], trained=[scores, bias])

    entry = examine(Workload("classifier", MEMORY_BOUND, classifier), "float32", ["sm_90"])
    assert entry.binaries and not list(entry.faults())
