"""A slice of the report on the workloads' binaries."""

import pytest
import torch
import torch.nn.functional as F

from .conftest import ON_STUB

pytestmark = ON_STUB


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
    from mutsafe_backend.codegen.triton import kernel
    from mutsafe_backend.schedule.gpu import blocks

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


def test_the_report_sees_the_operators_that_only_cuda_has():
    from benchmarks.triton_plans import compile_for_cuda
    from benchmarks.workloads import MODELS, Case, Workload

    def attention(setting):
        x = setting.randn(2, 4, 128, 64, grad=True)
        return Case(lambda x: F.dropout(F.scaled_dot_product_attention(x, x, x), 0.1), [x], trained=[x])

    _, (forward, _) = compile_for_cuda(Workload("attention", MODELS, attention), torch.float32)
    operators = {str(node.target) for node in forward.aot_graph.module.graph.nodes}
    assert {"aten._scaled_dot_product_efficient_attention.default", "aten.native_dropout.default"} <= operators
