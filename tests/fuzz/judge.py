"""Runs one program eagerly and compiled, and shrinks it if they differ."""

import traceback
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch._dynamo.utils import counters

from mutsafe_backend import MutsafeWarning
from mutsafe_backend.diagnostics.journal import Journal
from tests.support.devices import default_device, device_fault

from .generate import is_defined
from .prelude import compare, observe


@dataclass(frozen=True)
class Verdict:
    # "ok", "wrong", "error", "rejected plan", "crash", or "fails in Dynamo" if it does so with no backend at all.
    outcome: str
    detail: str = ""
    uncompiled_because: tuple[str, ...] = ()
    traceback: str = ""
    cache_notes: tuple[str, ...] = ()  # What the log says of the graph cache.

    @property
    def failed(self):
        return self.outcome not in ("ok", "fails in Dynamo")


def judge(program, backend, options):
    with default_device(program.device):
        verdict = _run(program, backend, options)
        if fault := device_fault(program.device):
            return Verdict("crash", _summary(fault))
        if verdict.outcome in ("wrong", "error") and _run(program, "eager", None).detail == verdict.detail:
            return replace(verdict, outcome="fails in Dynamo")
    return verdict


def shrink(program, verdict, judge_program):
    """Drop parts of a failing program for as long as it fails in the same way."""
    while True:
        for smaller in filter(is_defined, _smaller_programs(program)):
            if (new := judge_program(smaller)).outcome == verdict.outcome:
                program, verdict = smaller, new
                break
        else:
            return program, verdict


def _smaller_programs(program):
    if program.dynamic:
        yield replace(program, dynamic=False)
    for field in ("calls", "results", "statements"):
        parts = getattr(program, field)
        if len(parts) > 1 or field == "results":
            for n in reversed(range(len(parts))):
                # Without that result the bad index would be dead code, which a compiler may drop.
                if parts[n] != "last":
                    yield replace(program, **{field: parts[:n] + parts[n + 1 :]})


def _run(program, backend, options):
    f, calls = program.load()
    torch._dynamo.reset_code_caches()  # A full reset would also empty the cache of fake kernels, which is slow to fill.
    graphs_before = counters["stats"]["unique_graphs"]
    compiled = torch.compile(f, backend=backend, dynamic=program.dynamic or None, options=options)
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(Journal, "note") as note:
        warnings.simplefilter("always")
        for number, call in enumerate(calls, 1):
            expected = observe(f, call, program.order)
            try:
                actual = observe(compiled, call, program.order)
            except Exception as error:
                detail = f"call {number}: {type(error).__name__}: {_summary(error)}"
                return Verdict("error", detail, traceback=traceback.format_exc())
            try:
                compare(expected, actual, program.tolerance)
            except (AssertionError, torch.AcceleratorError) as error:  # A kernel's fault shows at the next copy.
                return Verdict("wrong", f"call {number}: {_summary(error)}")
    reasons = [str(warning.message) for warning in caught if issubclass(warning.category, MutsafeWarning)]
    if rejections := [reason for reason in reasons if "PlanError" in reason]:
        return Verdict("rejected plan", rejections[0])
    if counters["stats"]["unique_graphs"] == graphs_before and not reasons:
        reasons = ["Dynamo captured no graph"]
    return Verdict("ok", uncompiled_because=tuple(reasons), cache_notes=tuple(c.args[0] for c in note.mock_calls))


def _summary(error):
    """The message without Dynamo's quotation of the program, whose file has another name in each run."""
    return " ".join(str(error).partition("from user code:")[0].split())[:300]
