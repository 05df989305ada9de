"""The plans that a workload compiles to for a GPU, found without launching any generated kernel."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from mutsafe_backend import backend
from mutsafe_backend.diagnostics.record import Compilation, recording
from mutsafe_backend.frontend.aot_graph import AOTGraph, BoxedFunction

from .workloads import Case, Setting, Workload

_OPTIONS: dict[str, Any] = {"target": "triton", "strict": True}


@contextlib.contextmanager
def without_running() -> Iterator[None]:
    """Each AOT graph goes through all ten stages, and then its graph stands in for the launcher, which needs memory."""
    compile_aot_graph = backend._Compiler._compile

    def compile_only(compiler: Any, aot_graph: AOTGraph) -> BoxedFunction:
        compile_aot_graph(compiler, aot_graph)
        return lambda inputs: aot_graph.module(*inputs)

    with mock.patch.object(backend._Compiler, "_compile", compile_only):
        yield


def compile_for_cuda(workload: Workload, dtype: torch.dtype) -> tuple[Case, list[Compilation]]:
    """The tensors are real, on a GPU or its stub: autograd, attention and the optimizers ask a driver about them."""
    torch.compiler.reset()
    case = workload.case(Setting("cuda", dtype, "gpu"))
    function = torch.compile(case.function, backend="mutsafe", dynamic=False, options=_OPTIONS)
    with without_running(), recording() as compilations:
        results = case.forward(function)
        if case.trained:
            torch.autograd.grad(results, case.trained, [torch.empty_like(result) for result in results])
    return case, compilations
