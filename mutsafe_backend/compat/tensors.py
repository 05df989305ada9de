"""The quickest ways that torch has to make a tensor, and to look at one, from Python and from C."""

import ctypes
import functools
import sys

import torch
from torch._C._dynamo import guards

from .tensor_state import storage_key

# alias(tensor, sizes, strides, offset): `offset` counts from the tensor's first element, and autograd sees no view.
# Torch 2.16 takes only plain tuples here and below, and no `torch.Size`.
alias = guards._reinterpret_tensor  # type: ignore[attr-defined]
# empty_on_cpu(sizes, strides, dtype)
empty_on_cpu = guards._empty_strided_cpu  # type: ignore[attr-defined]
toggle_conjugate = torch._conj
toggle_negative = torch._neg_view
is_zero_placeholder = torch.Tensor._is_zerotensor  # Autograd's lazy zeros, which have no memory.
_use_count = torch.Tensor._use_count  # type: ignore[attr-defined]

CLASS_OFFSET = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # An object's header ends in its class.


def handle_offset() -> int | None:
    """Where a Python tensor holds the `at::Tensor` that torch's C interface takes. None if it is not where expected."""
    tensor, offset = empty_on_cpu((1,), (1,), torch.uint8), object.__basicsize__
    return offset if ctypes.c_void_p.from_address(id(tensor) + offset).value == tensor._cdata else None


@functools.cache
def torch_library() -> ctypes.CDLL:
    """Torch's extension module. A symbol is also looked up in what that depends on, such as its OpenMP runtime."""
    return ctypes.CDLL(torch._C.__file__)


def _holders(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The reference counts of the tensor in C++, of its storage in C++, and of its storage in Python."""
    storage = tensor.untyped_storage()
    return _use_count(tensor), torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


_NO_OTHER_HOLDERS = _holders(empty_on_cpu((1,), (1,), torch.uint8))


def is_only_tensor_on_its_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor covers a storage that torch allocated, and nothing else holds either."""
    if storage_key(tensor) is None or _holders(tensor) != _NO_OTHER_HOLDERS:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() == tensor.nbytes
