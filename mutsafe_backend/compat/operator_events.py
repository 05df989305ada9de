"""A record of the operators that run, with those that ATen calls inside them."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch.autograd import profiler_legacy


@contextlib.contextmanager
def operator_events() -> Iterator[list[Any]]:
    """Yields a list that has this thread's `FunctionEvent`s, with their shapes, when the block ends.

    This is the legacy profiler, because Kineto prints to stderr whenever it starts and stops.
    """
    events: list[Any] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        profiler = profiler_legacy.profile(record_shapes=True)
    with profiler:
        yield events
    events += profiler.function_events or ()
