"""Fresh processes, forked from one that has imported torch and done nothing else."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

from mutsafe_backend import MutsafeWarning

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "mutsafe_backend.backend", f"{__package__}.workload"])


def fresh_processes(count):
    return ProcessPoolExecutor(count, _context, _adopt, (dict(os.environ), _context.Barrier(count)))


def in_fresh_process(function, *args):
    with fresh_processes(1) as pool:
        return pool.submit(function, *args).result()


def _adopt(environment, start):
    os.environ.clear()
    os.environ.update(environment)
    warnings.simplefilter("error", MutsafeWarning)
    start.wait()
