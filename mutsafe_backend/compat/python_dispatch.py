"""Replaces kernels of torch's Python dispatcher, for one thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch._C import DispatchKey

from .operators import Operator

Kernels = dict[DispatchKey, Callable[..., Any]]


@contextlib.contextmanager
def python_kernels_in_this_thread(own: Mapping[Operator, Kernels]) -> Iterator[None]:
    """Have this thread dispatch to these kernels, while every other keeps torch's.

    An operator is shared by all threads, so it gets a class whose tables depend on the thread that reads them.
    Dynamo's lock admits one trace at a time.
    """
    classes = {operator: type(operator) for operator in own}
    try:
        for operator, kernels in own.items():
            tables = {"py_kernels": kernels, "_dispatch_cache": {}}
            fields = {name: _in_this_thread(name, table) for name, table in tables.items()}
            operator.__class__ = type(classes[operator].__name__, (classes[operator],), fields)
        yield
    finally:
        for operator, original in classes.items():
            operator.__class__ = original


def _in_this_thread(name: str, table: dict[DispatchKey, Any]) -> property:
    thread = threading.get_ident()
    return property(lambda operator: table if threading.get_ident() == thread else vars(operator)[name])
