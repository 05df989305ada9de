"""The plans that a workload compiles to for a GPU, found on fake tensors, so that no kernel runs."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from mutsafe_backend import backend
from mutsafe_backend.compat.fakes import FakeTensorMode
from mutsafe_backend.diagnostics.record import Compilation, recording
from mutsafe_backend.graph import channels_last
from mutsafe_backend.graph.half import BoxedFunction, Half

from .workloads import MODELS, Case, Setting, Workload

_OPTIONS: dict[str, Any] = {"target": "triton", "strict": True}


@contextlib.contextmanager
def without_running() -> Iterator[None]:
    """Each half goes through all ten stages, and then its graph stands in for the launcher, which needs memory."""
    compile_half = backend._compile_half

    def compile_only(*args: Any) -> BoxedFunction:
        compile_half(*args)
        (half,) = (arg for arg in args if isinstance(arg, Half))
        return lambda inputs: half.module(*inputs)

    with mock.patch.object(backend, "_compile_half", compile_only):
        yield


def compile_on_fakes(workload: Workload, dtype: torch.dtype) -> tuple[Case, list[Compilation]]:
    """The fakes are on the CPU, because autograd and the optimizers ask a real driver about fake GPU tensors."""
    torch.compiler.reset()
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    # A network's weights are real, since initialising and converting them needs values.
    with contextlib.nullcontext() if workload.group == MODELS else mode:
        case = workload.case(Setting("cpu", dtype, "gpu"))
    function = torch.compile(case.function, backend="mutsafe", dynamic=False, options=_OPTIONS)
    gpu_layouts = mock.patch.object(channels_last, "_gains_on_cpu", channels_last._gains_on_gpu)
    with mode, without_running(), gpu_layouts, recording() as halves:
        results = case.forward(function)
        if case.trained:
            torch.autograd.grad(results, case.trained, [torch.empty_like(result) for result in results])
    return case, halves
