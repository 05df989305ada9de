"""What the tests share."""

from .comparison import assert_same, difference
from .differential import Compiler, assert_matches_eager, conformance, runs_uncompiled
from .values import mixed, outcome, ramp

__all__ = [
    "Compiler",
    "assert_matches_eager",
    "assert_same",
    "conformance",
    "difference",
    "mixed",
    "outcome",
    "ramp",
    "runs_uncompiled",
]
