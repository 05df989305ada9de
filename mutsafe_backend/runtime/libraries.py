"""Shared libraries: those that hold kernels, and the C library's vector functions that kernels call."""

import ctypes
import functools
import platform
from pathlib import Path
from typing import Any

from . import cache


class Library(ctypes.CDLL):
    """A library from the kernel cache. It is pickled with its contents, so another process needs no compiler."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._file = path.name, cache.contents_of(path)  # The cache may be trimmed before it is pickled.

    def address_of(self, function: str) -> int:
        return ctypes.cast(self[function], ctypes.c_void_p).value or 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, self._file


@functools.cache
def _unpickled(name: str, contents: bytes) -> Library:
    _vector_library()
    return Library(cache.binary(name, lambda: contents))


@functools.cache
def has_vector_form(function: str, operands: int) -> bool:
    """Whether the C library has the SIMD forms of a math function that a compiler may call, as glibc does."""
    lanes = 4 if function.endswith("f") and function != "erf" else 2
    forms = [f"bN{lanes}"] if platform.machine() == "x86_64" else [f"nN{lanes}", "nN2"]
    return all(hasattr(_vector_library(), f"_ZGV{form}{'v' * operands}_{function}") for form in forms)


@functools.cache
def _vector_library() -> ctypes.CDLL | None:
    try:
        # Loaded globally, it also serves a compiler that links against an older C library, which lacks a function.
        return ctypes.CDLL("libmvec.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return None
