"""Products and attention that multiply blocks. tests/schedule has more programs, for `--target triton`."""

import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.triton_plans import without_running
from mutsafe_backend.compat.fakes import FakeTensorMode
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.lowering.ops import matmul
from tests.support import Compiler, assert_same
from tests.support.plans import kernels, library_calls

from .kernels import compile_for
from .scrutiny import in_mode

compile = Compiler(strict=True, target="triton")


def gated(x, gate, up, scales, state):
    state += F.silu(F.linear(x, gate)) * (F.linear(x, up.to(x.dtype)) * scales)


def gated_operands(rows, columns, depth, **kind):
    x, gate, scales, state = (
        torch.randn(n, **kind) / 4 for n in ((rows, depth), (columns, depth), columns, (rows, columns))
    )
    return x, gate, torch.randint(-9, 9, gate.shape, device=x.device, dtype=torch.int8), scales, state


def causal(q, k, v):
    scores = (q @ k.mT).masked_fill(torch.ones(q.shape[1], k.shape[1], device=q.device).triu(1) > 0, -math.inf)
    return scores.softmax(-1) @ v, scores.amax(-1)


def causal_operands(length, depth, **kind):
    return [torch.randn(2, length, depth, **kind) / 3 for _ in range(3)]


def multiplies(compilations):
    return sum("tl.dot(" in source for each in compilations for source in each.launcher.kernel_sources.values())


@pytest.mark.parametrize("mode", [None, "stressed", "simulated"])
@pytest.mark.parametrize(
    ("program", "make", "count"),
    [(gated, lambda: gated_operands(3, 50, 70), 1), (causal, lambda: causal_operands(70, 36), 2)],
    ids=["products", "attention"],
)
def test_float32_in_the_interpreter_under_stress_and_from_the_ptx(program, make, count, mode):
    expected = make()
    actual = [each.clone() for each in expected]
    with in_mode(mode), recording() as compilations:
        assert_same([program(*expected), expected], [compile(program)(*actual), actual])
    assert multiplies(compilations) == count and not library_calls(compilations)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_multiplied_as_it_is_and_no_further_from_the_exact_result(dtype):
    given = causal_operands(70, 36, dtype=dtype)
    exact = causal(*(each.double() for each in given))[0]
    with recording() as compilations:
        eager, compiled = ((each(*given)[0] - exact).norm() for each in (causal, compile(causal)))
    assert compiled <= 1.1 * eager and multiplies(compilations) == 2


def test_cuda_keeps_cublas():
    with FakeTensorMode(), without_running(), recording() as compilations:
        compile(gated)(*gated_operands(8, 512, 512, device="cuda"))
    assert library_calls(compilations) == ["aten.mm.default"] * 2


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_architecture_has_registers_and_shared_memory_for_them(architecture, monkeypatch):
    from benchmarks.triton_binaries import resources
    from mutsafe_backend.codegen.triton import emit

    monkeypatch.setattr(matmul, "PRODUCT_DEVICES", {"cuda"})
    with FakeTensorMode(), without_running(), recording() as compilations:
        compile(gated)(*gated_operands(8, 4096, 4096, device="cuda", dtype=torch.bfloat16))
        compile(causal)(*causal_operands(2048, 128, device="cuda", dtype=torch.bfloat16))
    variants = (emit([[kernel]])[0].launch.expected()[0] for kernel in kernels(compilations))
    binaries = [compile_for(architecture, variant) for variant in variants if "tl.dot(" in variant.text]
    assert len(binaries) == 3
    for binary in binaries:
        assert "mma" in binary.asm.get("ptx", "") or "mfma" in binary.asm["amdgcn"]
        assert resources(binary)[1] == 0 and binary.metadata.shared <= 64 << 10
