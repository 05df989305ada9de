"""Keeps a forked child from waiting for threads that it does not have.

GNU OpenMP's pool survives a fork without its threads, and the child hangs in its first parallel region. Eager
shares that fault, but kernels go parallel at smaller sizes: they start the pool in a parent where eager would not,
and use it in a child where eager would not.
"""

import functools
import os
import sys
from pathlib import Path

from ..compat.tensors import torch_library

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat.
_PAUSE_SOFT = 1


def _has_gnu_openmp() -> bool:
    """Whether torch uses GNU OpenMP. LLVM's and Intel's runtimes have its entry points too, but survive a fork."""
    library = torch_library()
    return hasattr(library, "GOMP_parallel") and not hasattr(library, "__kmpc_fork_call")


def _was_forked() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


_CAN_HANG = sys.platform == "linux" and hasattr(os, "register_at_fork") and _has_gnu_openmp()
_pause = getattr(torch_library(), "omp_pause_resource_all", None) if _CAN_HANG else None

# A fork before this module was loaded may have left a dead pool. The driver then starts threads for each large batch.
MAY_HAVE_DEAD_POOL = _CAN_HANG and _was_forked()

# Ending the pool lets parent and child each start one when they next need it. Ending a dead pool would hang.
if _pause and not MAY_HAVE_DEAD_POOL:
    os.register_at_fork(before=functools.partial(_pause, _PAUSE_SOFT))
