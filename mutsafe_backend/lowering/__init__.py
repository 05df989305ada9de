"""Stage 6: from a checked FX graph to a program in the loop IR."""

# Importing a family of operators enters its rules in the table.
from . import (  # noqa: F401
    activations,
    casts,
    convolution,
    cuda,
    division,
    dropout,
    factories,
    foreach,
    gathers,
    losses,
    movement,
    norms,
    pointwise,
    pooling,
    products,
    reductions,
    scatters,
    upsampling,
)
from .table import EmitterChoice, fuses
from .walk import lower

__all__ = ["EmitterChoice", "fuses", "lower"]
