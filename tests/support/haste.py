"""Dropping work that torch does for every compilation, and that no test looks at."""

import gc
import logging

import torch


def hasten_dynamo():
    gc.freeze()  # Dynamo collects after each compilation; keep torch's own objects out of that.
    gc.set_threshold(100_000)  # Tracing makes many objects and little garbage.
    # Pytest gives a handler to each logger that does not propagate, and then torch prints every graph for this one.
    trace_log = logging.getLogger("torch.__trace")
    trace_log.propagate, trace_log.disabled = True, True
    trace_log.handlers.clear()
    # For a statistic, Dynamo flushes the processor's caches and times each new set of guards.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
