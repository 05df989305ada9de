"""The runtime's C code, linked to the functions of Python and of torch that it calls.

Those functions belong to their stable interfaces, and are looked up in the running process. So the C compiler needs no
headers of theirs, and no OpenMP of its own.
"""

import ctypes
import itertools
import struct
from collections.abc import Callable, Collection, Sequence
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
        offset = handle_offset()
        classes = (0, 0) if offset is None else (id(torch.Tensor), id(torch.nn.Parameter))
        layout = _packed(*classes, CLASS_OFFSET, offset or 0)
        library.link_runtime(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(find), MAY_HAVE_DEAD_POOL, layout)
        if missing:
            raise ToolchainError(f"this Python and torch do not export {', '.join(missing)}")
        self._library = library
        self.addresses: Callable[..., bytes] = self._bound("addresses", None)

    def runner(self, words: Sequence[tuple[int, int]], tensors: int, integers: int) -> Callable[..., int]:
        """A function that runs the batches which `words` describe. See `template` in bindings.c."""
        return self._bound("run_template", _packed(tensors, integers, len(words), *itertools.chain(*words)))

    def memory_check(self, places: Collection[int], otherwise: MemoryCheck) -> MemoryCheck:
        """A function that calls `otherwise`, unless the list has plain tensors with memory at all these places."""
        return self._bound("check_memory", (_packed(len(places), *places), otherwise))

    def __reduce__(self) -> tuple[Any, ...]:
        return _link, (self._library,)

    def _bound(self, name: str, first_argument: Any) -> Any:
        return _FACTORY((f"bind_{name}", self._library))(first_argument)


_unpickled: dict[ctypes.CDLL, Runtime] = {}


def unpickled_runtime() -> Runtime | None:
    """The runtime that came with a stored graph, if any did."""
    return next(iter(list(_unpickled.values())), None)


def _link(library: ctypes.CDLL) -> Runtime:
    return _unpickled.get(library) or _unpickled.setdefault(library, Runtime(library))


def _packed(*words: int) -> bytes:
    return struct.pack(f"={len(words)}q", *words)
