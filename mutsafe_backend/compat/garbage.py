"""Pauses Python's garbage collector while a graph is compiled, loaded or captured."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Compiling makes many objects that live on. Each full collection walks all of torch's too, and frees little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
