"""What the tests share."""

from .comparison import assert_same, difference
from .differential import (
    Compiler,
    assert_matches_eager,
    broken_in_torch_2_11,
    changed_after_torch_2_14,
    conformance,
    runs_uncompiled,
)
from .values import mixed, outcome, ramp

__all__ = [
    "Compiler",
    "assert_matches_eager",
    "assert_same",
    "broken_in_torch_2_11",
    "changed_after_torch_2_14",
    "conformance",
    "difference",
    "mixed",
    "outcome",
    "ramp",
    "runs_uncompiled",
]
