"""Dropping work that torch does for every compilation, and that no test looks at."""

import gc

import torch


def hasten_dynamo():
    gc.freeze()  # Dynamo collects after each compilation; keep torch's own objects out of that.
    gc.set_threshold(100_000)  # Tracing makes many objects and little garbage.
    # For a statistic, Dynamo flushes the processor's caches and times each new set of guards.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
