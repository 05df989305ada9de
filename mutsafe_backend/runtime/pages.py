"""Allocates large CPU tensors on huge pages.

The allocator gets a large block fresh from the system, and faulting that in by small pages takes several times as long
as a kernel takes to fill it. NumPy gives Linux the same advice.
"""

import ctypes
import mmap

import torch

from ..compat.tensors import empty_on_cpu

LARGE = 4 << 20  # Bytes from which a block certainly covers a huge page.

_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_LIBC = ctypes.CDLL(None) if _ADVICE else None


def empty_on_huge_pages(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    tensor = empty_on_cpu(sizes, strides, dtype)
    if _LIBC and (length := tensor.nbytes) >= LARGE and 0 not in strides:
        start = tensor.data_ptr()
        skipped = -start % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(length - skipped - mmap.PAGESIZE), _ADVICE)
    return tensor
