"""The plans that a workload compiles to for a GPU, found on fake tensors, so that no kernel runs."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from mutsafe_backend.backend import _compile_half
from mutsafe_backend.compat.fakes import FakeTensorMode
from mutsafe_backend.diagnostics.record import Compilation, recording
from mutsafe_backend.graph.admit import admit
from mutsafe_backend.graph.half import BoxedFunction, Half
from mutsafe_backend.graph.trace import trace
from mutsafe_backend.options import Options

from .workloads import MODELS, Case, Setting, Workload


def without_running(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """A backend that takes each half through all ten stages, and then lets its graph stand in for the result."""

    def compile_half(half: Half) -> BoxedFunction:
        _compile_half(Options(target="triton", strict=True), half)
        return lambda arguments: half.module(*arguments)

    return admit(graph, inputs, functools.partial(trace, compile_half=compile_half), strict=True)


def compile_on_fakes(workload: Workload, dtype: torch.dtype) -> tuple[Case, list[Compilation]]:
    """The fakes are on the CPU, because autograd and the optimizers ask a real driver about fake GPU tensors."""
    torch.compiler.reset()
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    # A network's weights are real, since initialising and converting them needs values.
    with contextlib.nullcontext() if workload.group == MODELS else mode:
        case = workload.case(Setting("cpu", dtype, "gpu"))
    with mode, recording() as halves:
        results = case.forward(torch.compile(case.function, backend=without_running, dynamic=False))
        if case.trained:
            torch.autograd.grad(results, case.trained, [torch.empty_like(result) for result in results])
    return case, halves
