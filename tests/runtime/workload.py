"""A small program for faults to get in the way of."""

import torch

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Launch

from ..support import Compiler, assert_same, mixed


def step(x, total):
    total[1:] += total[:-1].clone()
    return (x * 2).softmax(-1) + total


def kernels_in(compilations):
    return sum(isinstance(each, Launch) for compilation in compilations for each in compilation.plan.work)


def run_checked(target="c", *, strict=True, width=8):
    """Compile `step` afresh, require eager's results, and return the number of kernels."""
    torch.compiler.reset()
    eager, compiled = ((mixed(4, width), mixed(width)) for _ in range(2))
    with recording() as compilations:
        result = Compiler(target=target, strict=strict)(step)(*compiled)
    assert_same((step(*eager), eager), (result, compiled))
    assert compilations
    return kernels_in(compilations)
