"""The lowering rules, by family of operators. Importing a family enters its rules in the table."""

from . import (  # noqa: F401
    activations,
    attention,
    casts,
    convolution,
    cuda,
    division,
    dropout,
    factories,
    foreach,
    gathers,
    losses,
    matmul,
    movement,
    norms,
    pointwise,
    pooling,
    reductions,
    scans,
    scatters,
    upsampling,
)
