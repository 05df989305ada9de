"""A seeded slice of the operator database. `python -m tests.operators` runs all of it."""

import random

import pytest

from .cases import COMMON_VARIANTS, EDGE_VARIANTS, cases_of
from .database import DTYPES, OPERATORS
from .judge import Settings, judge
from .second_order import checked_samples

# One operator for each family of rules and decompositions, and so sure to run kernels.
_LOWERED = """
    add div.floor_rounding pow bitwise_left_shift nn.functional.gelu _foreach_addcmul full_like cat constant_pad_nd
    gather __getitem__ index_put scatter_add slice_scatter sum max.reduction_with_dim var_mean linalg.vector_norm
    nn.functional.cross_entropy nn.functional.layer_norm nn.functional.batch_norm nn.functional.smooth_l1_loss roll
"""
_OTHERS = 40


def _assert_as_in_eager(operator, target, other_dtypes, variants=COMMON_VARIANTS):
    supported = [name for name, dtype in DTYPES.items() if dtype in OPERATORS[operator].supported_dtypes("cpu")]
    dtypes = supported[:1] + random.Random(operator).sample(supported[1:], min(other_dtypes, len(supported[1:])))
    settings = Settings(target=target, dtypes=tuple(dtypes), variants=variants, limit=1)
    cases = list(cases_of(operator, settings))
    report = judge(cases, settings)
    failures = [f"{each.case} {each.detail}" for each in report.verdicts if each.outcome == "failed"]
    assert not failures, "\n".join(failures)
    return cases, report


@pytest.mark.parametrize("operator", _LOWERED.split())
def test_lowered_operator(operator, target):
    cases, report = _assert_as_in_eager(operator, target, other_dtypes=1)
    assert all(each.outcome != "untraceable" for each in report.verdicts)
    assert any(case.differentiates for case in cases) or not OPERATORS[operator].supports_autograd
    assert report.kernels or target == "aten"


@pytest.mark.parametrize("operator", ["lerp", "std", "nn.functional.huber_loss", "nn.functional.layer_norm"])
def test_mixed_types_constant_rows_and_extreme_magnitudes(operator, target):
    cases, report = _assert_as_in_eager(operator, target, other_dtypes=0, variants=EDGE_VARIANTS)
    assert {case.variant for case in cases} >= {"constant", "tiny_gradient", "huge"}
    assert report.kernels or target == "aten"


@pytest.mark.parametrize("operator", random.Random(0).sample(sorted(OPERATORS.keys() - _LOWERED.split()), _OTHERS))
def test_other_operator(operator, target):
    _, report = _assert_as_in_eager(operator, target, other_dtypes=0)
    if all(each.outcome == "untraceable" for each in report.verdicts):
        pytest.skip("no sample reaches a backend on the CPU")


@pytest.mark.parametrize("operator", ["div.no_rounding_mode", "nn.functional.layer_norm", "linalg.eigvalsh"])
def test_gradgradcheck(operator, target):
    ((_, outcome, error),) = checked_samples(operator, target=target, limit=1)
    assert outcome == "passed", error
