"""The runtime's C code, linked to the functions of Python and of torch that it calls.

Those functions belong to their stable interfaces, and are looked up in the running process. So the C compiler needs no
headers of theirs, and no OpenMP of its own.
"""

import ctypes
import struct
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from ..compat.tensors import CLASS_OFFSET, handle_offset, torch_library
from ..errors import ToolchainError
from .forks import MAY_HAVE_DEAD_POOL

_FILES = ("driver.c", "memory.c", "bindings.c")  # Each file may use those before it.
_FACTORY = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)

# Raises if a tensor in the list lacks memory, and puts real zeros in place of a zero tensor.
MemoryCheck = Callable[[list[Any]], None]


def source() -> str:
    return "\n".join(Path(__file__).with_name(name).read_text("utf-8") for name in _FILES)


class Runtime:
    """The functions of a library built from `source()`. Raises ToolchainError if it cannot be linked."""

    def __init__(self, library: ctypes.CDLL) -> None:
        missing = []

        def find(name: bytes) -> int | None:
            holder = ctypes.pythonapi if name.startswith(b"Py") else torch_library()
            if function := getattr(holder, name.decode(), None):
                return ctypes.cast(function, ctypes.c_void_p).value
            missing.append(name.decode())
            return None

        if not hasattr(library, "link_runtime"):
            raise ToolchainError("the C compiler built a library that exports no functions")
        library.link_runtime(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(find), MAY_HAVE_DEAD_POOL)
        if missing:
            raise ToolchainError(f"this Python and torch do not export {', '.join(missing)}")
        self.run_batches: Callable[[bytes], int] = _FACTORY(("new_batch_runner", library))(None)
        self._new_memory_check = _FACTORY(("new_memory_check", library))
        self._handle_offset = handle_offset()

    def memory_check(self, places: Collection[int], otherwise: MemoryCheck) -> MemoryCheck:
        """A function that calls `otherwise`, unless the list has plain tensors with memory at all these places."""
        if self._handle_offset is None:
            return otherwise
        words = (id(torch.Tensor), id(torch.nn.Parameter), CLASS_OFFSET, self._handle_offset, len(places), *places)
        return self._new_memory_check((struct.pack(f"={len(words)}q", *words), otherwise))
