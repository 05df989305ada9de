"""The runtime's C code, linked to the functions of Python and of torch that it calls.

Those are looked up in the running process. So the C compiler needs no headers and no OpenMP of its own.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ..compat.tensors import CLASS_OFFSET, handle_offset, torch_library
from ..errors import ToolchainError
from .forks import MAY_HAVE_DEAD_POOL

_EXPORTS = ("link_driver", "run_batch", "link_memory", "memory_test")


def source() -> str:
    return "\n".join(Path(__file__).with_name(name).read_text("utf-8") for name in ("driver.c", "memory.c"))


class Runtime:
    """`library` was built from `source()`. Raises ToolchainError if a function on either side is missing."""

    def __init__(self, library: ctypes.CDLL) -> None:
        missing = [name for name in _EXPORTS if not hasattr(library, name)]

        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
        def find(name: bytes) -> int | None:
            function = getattr(ctypes.pythonapi if name.startswith(b"Py") else torch_library(), name.decode(), None)
            if function is None:
                missing.append(name.decode())
            return ctypes.cast(function or 0, ctypes.c_void_p).value

        self._handle_offset = handle_offset()
        if not missing:
            classes = map(ctypes.py_object, (torch.Tensor, torch.nn.Parameter))
            library.link_driver(find, MAY_HAVE_DEAD_POOL)
            library.link_memory(find, *classes, *map(ctypes.c_ssize_t, (CLASS_OFFSET, self._handle_offset or 0)))
        if missing:
            raise ToolchainError(f"cannot link the C runtime, for want of {', '.join(missing)}")
        self.run_batch: Callable[[bytes], int] = library.run_batch
        self._memory_test = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("memory_test", library))

    def memory_test(self, places: Iterable[int]) -> Callable[[list[Any]], bool] | None:
        """A function that is true only if a list's tensors at these places all have memory. None if C cannot tell."""
        words = (*places, -1)
        return self._memory_test(struct.pack(f"={len(words)}q", *words)) if self._handle_offset else None
