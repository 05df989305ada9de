"""The runner notices what it is there to notice."""

import os

import pytest
import torch

from mutsafe_backend.lowering.table import RULES

from . import workers
from .cases import Case
from .comparison import differences
from .database import Sample
from .judge import Report, Settings, judge
from .program import Observation

_CASE = Case("neg", "float32", "plain", Sample("0", (torch.tensor([1.0, 2.0]),), {}))


def _aspects(expected, actual, reference=None):
    observations = (each and Observation([], each) for each in (expected, actual, reference))
    return [fault.aspect for fault in differences(_CASE, *observations)]


def test_each_aspect_is_compared():
    x = torch.tensor([[0.0, 1.0], [2.0, torch.inf]])
    assert _aspects([x], [x.clone()]) == []
    assert _aspects([x], [x + 1e-3]) == ["values"]
    assert _aspects([x], [x.where(x != 0, -0.0)]) == ["signed zeros"]
    assert _aspects([x], [x.clamp(max=9)]) == ["finite for non-finite"]
    assert _aspects([x], [x.where(x < 9, torch.nan)]) == ["kind of non-finite"]
    assert _aspects([x], [x.double()]) == ["type"]
    assert _aspects([x], [x.t().contiguous().t()]) == ["strides"]
    assert _aspects([x, x.clone()], [x, x[:]]) == ["aliasing"]
    assert _aspects([x], [x, x]) == ["structure"]


def test_tolerance_is_widened_only_towards_float64():
    eager, exact = [torch.tensor([1.01])], [torch.tensor([1.0], dtype=torch.float64)]
    assert _aspects(eager, [torch.tensor([0.995])], exact) == []
    assert _aspects(eager, [torch.tensor([1.02])], exact) == ["values"]


def _wrong(b, x):
    return b.load(x, [0])


def _raising(b, x):
    raise NotImplementedError


@pytest.mark.parametrize("rule", [_wrong, _raising])
def test_a_faulty_rule_fails_its_own_case_only(rule, monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.neg.default, rule)
    sound = Case("abs", "float32", "plain", _CASE.sample)
    report = judge([sound, _CASE], Settings(target="c"))
    assert [each.outcome for each in report.verdicts] == ["same", "failed"]


def test_a_crash_costs_one_operator(monkeypatch):
    monkeypatch.setattr(workers, "judge_operator", lambda name, _: os._exit(1) if name == "neg" else Report(kernels=1))
    reports = dict(workers.judge_all(["neg", "abs"], Settings(), jobs=1, patience=60))
    assert [each.outcome for each in reports["neg"].verdicts] == ["failed"]
    assert reports["abs"] == Report(kernels=1)
