"""Compiles a workload with each backend and checks it against eager, then waits for an idle machine to time them."""

import functools
import os

import torch

from benchmarks import measure
from benchmarks.workloads import DECODE, MODELS, WORKLOADS, Setting
from mutsafe_backend.lowering.ops import matmul
from tests.support.devices import recording_replays

from ..results import Outcome
from ..worker import failure
from ..workloads import BACKENDS, INDUCTOR, OURS, OURS_GRAPHED, TARGETS
from .torch_worker import TorchWorker

_CHECKED_STEP = 6  # By then a CUDA graph is being replayed.
_ROUNDS, _LEAST_SECONDS = 10, 3


def serve(connection):
    worker = TorchWorker(connection)
    os.environ["MUTSAFE_STRICT"] = "1"
    worker.serve(TARGETS, lambda name: _run(name, worker))


def setting_for(settings):
    return Setting(settings.device, torch.bfloat16, settings.scale)


def _run(name, worker):
    workload, setting = WORKLOADS[name.removesuffix("+products")], setting_for(worker.settings)
    if TARGETS[name].products:
        matmul.PRODUCT_DEVICES.add(setting.device)  # Each case has a process of its own.
    steps, found, faults, least_bytes = _prepare(workload, setting, worker.settings.values)
    data = {"group": workload.group, "least_bytes": least_bytes, "backends": found}
    if OURS in steps:
        if setting.device == "cuda":
            torch.cuda.empty_cache()
            data["held_bytes"] = torch.cuda.memory_reserved()
        print(*(f"{backend}: {fault.summary}" for backend, fault in faults.items()), sep="\n")  # In case of a crash.
        worker.wait_until_alone()
        for backend, times in measure.time_in_turns(steps, setting, _ROUNDS, _LEAST_SECONDS).items():
            found[backend] |= times
        data["copy_bandwidth"] = measure.copy_bandwidth(setting)
    summary = "; ".join(f"{backend}: {fault.summary}" for backend, fault in faults.items())
    evidence = "\n".join(f"--- {backend}\n{fault.evidence}" for backend, fault in faults.items())
    return Outcome("failed" if faults else "passed", summary, evidence, data)


def _prepare(workload, setting, compares_values):
    """Each backend's step, warmed up. A backend that raises is left out, and the others are still timed."""
    steps, found, faults = {}, {}, {}
    for backend in BACKENDS:
        print(f"preparing {backend}")
        case = workload.case(setting)
        step = functools.partial(case.step, measure.compiled(case, backend))
        try:
            for _ in range(_CHECKED_STEP - 1):
                step()
            with recording_replays() as replays:
                results = step()
        except Exception as error:
            if backend == "eager":
                raise
            faults[backend] = failure(error)
            continue
        steps[backend], found[backend] = step, {"replays": len(replays)} if "/" in backend else {}
        if backend == "eager":
            expected = results
            continue
        if compares_values:
            found[backend]["error"] = measure.largest_error(expected, results)
        if backend in (OURS, OURS_GRAPHED) and (fault := _fault(workload, expected, results, found, backend)):
            faults[backend] = Outcome("failed", fault)
        del results  # A caller that holds them may cost the next step a copy.
    return steps, found, faults, case.least_bytes


def _fault(workload, expected, actual, found, backend):
    if (wanted := _types(expected)) != (got := _types(actual)):
        return f"eager gives {wanted}, compiled {got}"
    tolerance = measure.tolerance_for(expected)
    if workload.group in (MODELS, DECODE):
        # In bfloat16, rounding alone moves a deep network's gradients that far, and Inductor's error shows how far.
        tolerance = min(max(tolerance, 2 * found.get(INDUCTOR, {}).get("error", 0)), 0.7)
    error = found[backend].get("error", 0)
    return f"a relative error of {error:.2g}, of {tolerance:.2g} allowed" if error > tolerance else None


def _types(tensors):
    return [(tensor.dtype, tuple(tensor.shape)) for tensor in tensors]
