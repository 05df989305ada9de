"""Measurements of one workload, each meant for a process of its own."""

import gc
import importlib
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from mutsafe_backend.diagnostics.explain import clock

from .workloads import DECODE, SIMULATION, Case, Setting, Workload

BACKENDS = ("eager", "inductor", "mutsafe")
# Inductor at its best, a second peer for decoding. It assumes that no weight ever changes.
TUNED, _TUNED_OPTIONS = "tuned_inductor", {"freezing": True, "max_autotune": True, "cpp_wrapper": True}
DYNAMO = "dynamo"  # `backend="eager"`, whose first call is the least that any backend can take.
NUMBA = "numba"  # Hand-written loops, a second peer for simulations.
# Imported before any clock starts, for all backends alike.
LIBRARIES = ("torch._dynamo", "transformers.modeling_utils", "torchvision")
_LIBRARY_WORDS = ("mm", "linear_pointwise", "conv", "attention")
_TURN_SECONDS = 0.02  # Each backend runs about this long before the next has its turn.
_LEAST_SECONDS = 6


def enter_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    tempfile.tempdir = None  # It has remembered the old TMPDIR.
    torch.backends.cudnn.allow_tf32 = False  # Its rounding would pass for a wrong result.
    for name in LIBRARIES:
        importlib.import_module(name)


def compiled(case: Case, backend: str) -> Callable[..., Any]:
    """`backend` may name a mode too, as in "inductor/reduce-overhead"."""
    name, _, mode = backend.partition("/")
    if name == "eager":
        return case.function
    name = "eager" if name == DYNAMO else name
    if name == TUNED:
        return torch.compile(case.function, options=_TUNED_OPTIONS)
    options = {"strict": True} if backend == "mutsafe" else None  # Torch takes no options beside a mode.
    function = torch.compile(case.function, backend=name, mode=mode or None, options=options)
    # Other backends have no double backward, and raise without this setting.
    needs_tracing = case.takes_gradients and name != "mutsafe"
    return torch._dynamo.config.patch(trace_autograd_ops=True)(function) if needs_tracing else function


def hand_written(workload: Workload, setting: Setting) -> Callable[..., Any] | None:
    """The workload's function as Numba loops, if it has been written so."""
    if workload.group != SIMULATION or (setting.device, setting.dtype) != ("cpu", torch.float32):
        return None
    from .workloads import numba_loops

    def function(*inputs: Any) -> Tensor | None:
        result = loops(*(each.numpy() if isinstance(each, Tensor) else each for each in inputs))
        return None if result is None else torch.from_numpy(result)

    loops = getattr(numba_loops, workload.name, None)
    return loops and function


def first_call(workload: Workload, setting: Setting, backend: str) -> float:
    case = workload.case(setting)
    gc.freeze()  # In a forked process, one full collection copies the whole heap.
    return _seconds(lambda: case.step(compiled(case, backend)), setting, 1)


def steady_state(workload: Workload, setting: Setting, rounds: int) -> dict[str, dict[str, Any]]:
    """Check each backend against eager, then time them in turn, so that all see the same machine."""
    backends = [*BACKENDS, TUNED] if workload.group == DECODE else list(BACKENDS)
    cases = {backend: workload.case(setting) for backend in backends}
    functions = {backend: compiled(case, backend) for backend, case in cases.items()}
    if loops := hand_written(workload, setting):
        backends.append(NUMBA)
        cases[NUMBA], functions[NUMBA] = workload.case(setting), loops
    steps = {backend: lambda b=backend: cases[b].step(functions[b]) for backend in backends}
    found: dict[str, dict[str, Any]] = {backend: {} for backend in backends}

    expected = _seeded(steps["eager"])
    for backend in backends[1:]:
        with torch._inductor.config.patch(freezing=backend == TUNED):  # Dynamo reads it before any option applies.
            error = largest_error(expected, _seeded(steps[backend]))
        found[backend]["matches_eager"] = error <= tolerance_for(expected)
    del expected

    times = time_in_turns(steps, setting, rounds, _LEAST_SECONDS)
    for backend, case in cases.items():
        found[backend] |= times[backend] | {"least_bytes": case.least_bytes}
        found[backend] |= {"peak_bytes": _allocations(steps[backend], setting)[0]}
        found[backend] |= {"saved_bytes": saved_bytes(case, functions[backend], setting)}
        found[backend] |= {"library_share": _library_share(steps[backend], setting)}
    return found


def time_in_turns(
    steps: Mapping[str, Callable[[], Any]], setting: Setting, rounds: int, least_seconds: float
) -> dict[str, dict[str, float]]:
    """The time of each backend's step, its spread, and its ratio to that of the one named "mutsafe"."""
    for step in steps.values():
        _seconds(step, setting, 2)
    repeats = {b: max(1, round(_TURN_SECONDS / _seconds(step, setting, 1))) for b, step in steps.items()}
    times: dict[str, list[float]] = {backend: [] for backend in steps}
    deadline = time.perf_counter() + least_seconds
    while len(times["mutsafe"]) < rounds or time.perf_counter() < deadline:
        for backend, step in steps.items():
            step()  # The previous backend has left its own data in the caches.
            times[backend].append(_seconds(step, setting, repeats[backend]))

    def summary(turns: list[float]) -> dict[str, float]:
        # Neighbouring turns see the same load on a shared machine, so ratios are taken round by round.
        ratio = statistics.median(a / b for a, b in zip(turns, times["mutsafe"]))
        low, median, high = statistics.quantiles(turns, n=4)
        return {"time_over_mutsafe": ratio, "seconds": median, "spread": (high - low) / median}

    return {backend: summary(turns) for backend, turns in times.items()}


def saved_bytes(case: Case, function: Callable[..., Any], setting: Setting) -> int:
    """What forward leaves allocated beside its results."""
    if not case.trained:
        return 0
    results: list[Tensor] = []
    _, alive = _allocations(lambda: results.extend(case.forward(function)), setting)
    return alive - sum(result.nbytes for result in results)


def copy_bandwidth(setting: Setting) -> float:
    """Bytes read and written in a second, by the quickest of some copies that no cache holds."""
    return clock.copy_bandwidth(torch.device(setting.device), torch.get_num_threads())


def _seconds(step: Callable[[], Any], setting: Setting, repeats: int) -> float:
    synchronize = torch.get_device_module(setting.device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) / repeats


def _seeded(step: Callable[[], list[Tensor]]) -> list[Tensor]:
    torch.manual_seed(1)
    return step()


def largest_error(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    """The largest relative error of any tensor.

    It is taken by norms: in a deep network a rounding error that flips one ReLU changes some elements entirely.
    """
    norms = [_norm(tensor) for tensor in expected]
    floor = 1e-3 * max(norms) or 1.0  # A gradient that is zero in theory is all rounding error.
    errors = [
        _norm(a ^ b if a.dtype == torch.bool else a.detach() - b.detach()) / (norm + floor)
        for a, b, norm in zip(expected, actual, norms, strict=True)
    ]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def tolerance_for(expected: Sequence[Tensor]) -> float:
    """The `largest_error` that rounding explains. Many tensors are the gradients of a deep network."""
    has_halves = any(each.is_floating_point() and each.itemsize < 4 for each in expected)
    return 0.1 if has_halves else 0.03 if len(expected) > 8 else 1e-4


def _norm(tensor: Tensor) -> float:
    return float(tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).norm())


def _allocations(step: Callable[[], Any], setting: Setting) -> tuple[int, int]:
    """The most bytes that the step has allocated at once, and how many it leaves allocated."""
    if setting.device != "cpu":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = (event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]")
    alive = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        alive += event.nbytes()
        peak = max(peak, alive)
    return peak, alive


def _library_share(step: Callable[[], Any], setting: Setting) -> float:
    """The part of a step that goes to matrix products, convolutions and attention in ATen."""
    on_cpu = setting.device == "cpu"
    with profile(activities=[ProfilerActivity.CPU] if on_cpu else None) as profiler:
        seconds = _seconds(step, setting, 1)

    def microseconds(event: Any) -> float:
        if event.name.startswith(("aten::", "mkldnn::")) and any(word in event.name for word in _LIBRARY_WORDS):
            return event.cpu_time_total if on_cpu else event.device_time_total
        return sum(map(microseconds, event.cpu_children))

    return sum(microseconds(event) for event in profiler.events() if event.cpu_parent is None) / 1e6 / seconds
