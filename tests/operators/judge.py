"""Gives each case of an operator a verdict."""

import itertools
import sys
import traceback
from dataclasses import dataclass, field

import torch

from mutsafe_backend import UnsupportedError
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Launch
from tests.support.devices import device_fault
from tests.triton.scrutiny import scrutinised

from .cases import VARIANTS, cases_of
from .comparison import Difference, differences
from .database import DTYPES
from .exceptions import reason_for
from .program import describe, draws_random_numbers, observe
from .transfer import moved, obstacle

_BATCH = 48
OUTCOMES = {
    "same": "as in eager",
    "closer": "beyond the tolerance, but no further from float64 than eager",
    "untraceable": "Dynamo cannot make one graph of it",
    "upstream": "aot_eager gets it wrong in the same respect",
    "excepted": "listed in exceptions.py",
    "refused": "eager takes it on the CPU, but not on this device",
    "needs values": "its control flow depends on the values that --no-values does without",
    "failed": "wrong, or raised",
}


@dataclass(frozen=True)
class Settings:
    target: str = "auto"
    device: str = "cpu"
    values: bool = True  # Whether they are compared.
    triton_mode: str | None = None
    dtypes: tuple = tuple(DTYPES)
    variants: tuple = VARIANTS
    seed: int = 0
    first: int = 0
    limit: int = sys.maxsize
    lowered_only: bool = False
    dynamic: bool = False


@dataclass(frozen=True)
class Verdict:
    case: str
    outcome: str
    detail: str = ""
    traceback: str = ""


@dataclass
class Report:
    verdicts: list = field(default_factory=list)
    kernels: int = 0


def judge_operator(operator, settings):
    cases, left_out = [], []
    with scrutinised(settings.target, settings.triton_mode):
        for case in cases_of(operator, settings):
            if settings.device != "cpu":
                case = moved(case, settings.device)
                if found := obstacle(case, has_values=settings.values):
                    left_out.append(Verdict(case.name, *found))
                    continue
            cases.append(case)
        report = judge(cases, settings)
    report.verdicts += left_out
    if fault := device_fault(settings.device):
        raise RuntimeError(f"the device failed: {fault}")
    return report


def judge(cases, settings):
    report = Report()
    for _, alike in itertools.groupby(sorted(cases, key=_trains), key=_trains):
        while batch := list(itertools.islice(alike, _BATCH)):
            with recording() as compilations:
                found = _compare(
                    batch, settings, backend="mutsafe", options={"target": settings.target, "strict": True}
                )
            report.kernels += sum(
                isinstance(step, Launch) for compilation in compilations for step in compilation.plan.work
            )
            report.verdicts += _verdicts(batch, found, settings)
    return report


def _trains(case):
    return case.differentiates


def _verdicts(cases, found, settings):
    suspects = [n for n, (outcome, _) in enumerate(found) if outcome == "failed"]
    if suspects and draws_random_numbers(cases):  # Then each case depends on those before it.
        suspects = range(len(cases))
    baseline = dict(zip(suspects, _compare([cases[n] for n in suspects], settings, backend="aot_eager")))
    for n, (case, (outcome, faults)) in enumerate(zip(cases, found)):
        if outcome == "failed":
            shared = {fault.aspect for fault in baseline[n][1]}
            ours = [fault for fault in faults if fault.aspect not in shared]
            unexplained = [fault for fault in ours if not reason_for(case, fault, settings.triton_mode)]
            outcome, faults = (
                "failed" if unexplained else "excepted" if ours else "upstream",
                unexplained or ours or faults,
            )
        detail = f"{describe(case)} {faults[0].aspect}: {faults[0].detail}" if faults else ""
        yield Verdict(case.name, outcome, detail, faults[0].traceback if faults else "")


def _compare(cases, settings, **keywords):
    """An outcome and the differences from eager for each case. A batch that raises is split."""
    if not cases:
        return []
    torch.compiler.reset()
    try:
        actual = observe(
            cases, lambda program: torch.compile(program, fullgraph=True, dynamic=settings.dynamic, **keywords)
        )
    except Exception as error:
        if len(cases) > 1:
            size = -(-len(cases) // 4)
            return [
                each for n in range(0, len(cases), size) for each in _compare(cases[n : n + size], settings, **keywords)
            ]
        in_dynamo = isinstance(error, torch._dynamo.exc.TorchDynamoException) and not hasattr(error, "inner_exception")
        aspect = "uncompiled" if isinstance(getattr(error, "inner_exception", None), UnsupportedError) else "error"
        detail = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return [("untraceable" if in_dynamo else "failed", [Difference(aspect, detail, traceback.format_exc())])]
    return [_outcome(*each, values=settings.values) for each in zip(cases, observe(cases), actual)]


def _outcome(case, expected, actual, *, values):
    faults = list(differences(case, expected, actual, values=values))
    if not faults:
        return "same", faults
    if not values:
        return "failed", faults
    try:
        (reference,) = observe([case], in_float64=True)
    except RuntimeError:
        return "failed", faults
    remaining = list(differences(case, expected, actual, reference))
    return "failed" if remaining else "closer", remaining or faults
