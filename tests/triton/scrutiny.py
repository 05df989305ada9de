"""The ways in which the tests and the sweeps can run the Triton kernels of CPU tensors."""

import contextlib
import platform
import unittest

import numpy as np

from .fence import fenced


def add_options(add):
    """They set `triton_mode`."""
    add_mode = {"action": "store_const", "dest": "triton_mode"}
    add("--triton-stress", const="stressed", help="interpret with tiny blocks, in reverse order", **add_mode)
    add("--triton-ptx", const="simulated", help="compile for sm_90, and simulate the PTX", **add_mode)


def in_mode(mode):
    if mode == "simulated":
        if (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64") or np.__version__.startswith("1."):
            raise unittest.SkipTest("the PTX simulator needs NumPy 2 and glibc on x86-64")
        from .simulation import simulated

        return simulated()
    if mode == "stressed":
        from .stress import stressed  # It needs Triton.

        return stressed()
    return contextlib.nullcontext()


@contextlib.contextmanager
def scrutinised(target, mode):
    """For the sweeps, which run outside pytest and its plugin."""
    with in_mode(mode), fenced() if target == "triton" else contextlib.nullcontext():
        yield
