"""Fake CUDA tensors through all ten stages, and the report on binaries, with no GPU."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.triton_plans import without_running
from mutsafe_backend.compat.fakes import FakeTensorMode
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Invoke, Launch
from tests.cuda import stub
from tests.support import Compiler


def test_fake_cuda_tensors_take_an_inference_graph_through_every_stage():
    from benchmarks.triton_binaries import inspect
    from mutsafe_backend.codegen.triton import emit

    def layer(x, weight, cache, position, scale):
        hidden = F.gelu(F.layer_norm(x, x.shape[-1:]) @ weight) * scale
        cache.index_copy_(0, position, hidden)
        return hidden.softmax(-1)

    with FakeTensorMode(), without_running(), recording() as compilations:
        x, weight, cache = (torch.empty(rows, 1024, device="cuda", dtype=torch.bfloat16) for rows in (64, 1024, 4096))
        position, scale = torch.empty(64, device="cuda", dtype=torch.int64), torch.empty(())
        Compiler(strict=True)(layer, fullgraph=True)(x, weight, cache, position, scale)
    (compilation,) = compilations
    calls = [step.call.origin.operator for step in compilation.plan.work if isinstance(step, Invoke)]
    kernels = [step.kernel for step in compilation.plan.work if isinstance(step, Launch)]
    assert len(calls) == 2 and "aten.mm.default" in calls  # The other reads the CPU's scalar.
    assert len(kernels) >= 3 and all(kernel.device.type == "cuda" for kernel in kernels)
    assert all("@triton.jit" in compilation.launcher.kernel_sources[kernel] for kernel in kernels)
    facts = [inspect(emit([[kernel]])[0].launch.kernels[0], "sm_90") for kernel in kernels]
    assert {(each.spilled_bytes, each.width or 128) for each in facts} == {(0, 128)}


@pytest.mark.skipif(bool(stub.obstacle()), reason=str(stub.obstacle()))
def test_the_report_finds_a_gpu_or_runs_on_the_stub(capfd):
    from benchmarks.triton_report import main

    assert main(["--only", "call_overhead", "--dtype", "float32", "--architecture", "sm_90"]) == 0
    assert "call_overhead in float32: 1 launches" in capfd.readouterr().out
