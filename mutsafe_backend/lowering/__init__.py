"""Stage 6: from a checked FX graph to a program of loops over immutable values."""

from . import ops  # noqa: F401
from .table import FUSIBLE, EmitterChoice, fuses
from .walk import lower

__all__ = ["FUSIBLE", "EmitterChoice", "fuses", "lower"]
