"""Runs each measurement in a process of its own, so that none inherits another's heap or compiled code."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from . import measure
from .workloads import Setting


def in_new_process(setting: Setting, environment: dict[str, str], function: Callable[..., Any], *args: Any) -> Any:
    # A child that first imports `forks` after the fork distrusts torch's thread pool, and its kernels run slowly.
    multiprocessing.set_forkserver_preload([measure.__name__, *measure.LIBRARIES, "mutsafe_backend.runtime.forks"])
    # A forked process cannot use CUDA once a library has counted the GPUs in its parent.
    context = multiprocessing.get_context("forkserver" if setting.device == "cpu" else "spawn")
    with ProcessPoolExecutor(1, context, measure.enter_environment, (environment,)) as pool:
        return pool.submit(function, *args).result()
