"""Keeps tensors without memory away from kernels.

No guard notices that a storage was freed or shrunk, as FSDP does to parameters, and a zero tensor never had memory.
"""

from array import array
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..compat.tensors import is_zero_placeholder
from ..errors import MutsafeError
from .native import MemoryCheck, Runtime
from .toolchain import native_runtime


class Use(NamedTuple):
    """How a plan uses a tensor whose memory is checked. `description` names the tensor in an error."""

    description: str
    is_updated: bool = False
    is_in_kernel: bool = False


def memory_check(uses: Mapping[int, Use], runtime: Runtime | None) -> MemoryCheck:
    """A function that applies `with_memory` at these places of a list. The C runtime, if given, is a fast path."""

    def check(tensors: list[Any]) -> None:
        for place, use in uses.items():
            tensors[place] = with_memory(tensors[place], use)

    return runtime.memory_check(uses, check) if runtime else check


def address_reader() -> Callable[..., bytes]:
    """A function that packs its arguments' `data_ptr()`s as 64-bit words. It is the C runtime's, if that is built."""
    runtime = native_runtime(may_compile=False)
    return runtime.addresses if runtime else lambda *tensors: array("q", map(torch.Tensor.data_ptr, tensors)).tobytes()


def with_memory(tensor: torch.Tensor, use: Use) -> torch.Tensor:
    """Returns `tensor`, or real zeros for a zero tensor. Raises if its storage cannot hold its elements."""
    if tensor.numel() == 0 or tensor.is_meta:  # ATen takes a meta tensor, and `conform` keeps it from a kernel.
        return tensor
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    if is_zero_placeholder(tensor):
        if use.is_updated:
            raise MutsafeError(f"{use.description} is a ZeroTensor, and those are immutable. Write to a clone of it")
        zeros = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=tensor.dtype, device=tensor.device)
        return zeros.as_strided(tensor.shape, tensor.stride(), offset)
    last = offset + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    needed = (last + 1) * tensor.itemsize
    if storage.nbytes() < needed:
        raise MutsafeError(
            f"{use.description}, a tensor of shape {tuple(tensor.shape)}, needs {needed} bytes of storage but has "
            f"{storage.nbytes()}. Its storage was freed or shrunk, and must be allocated again before this call"
        )
    if use.is_in_kernel and tensor.data_ptr() == offset * tensor.itemsize:
        raise MutsafeError(f"{use.description} is a {type(tensor).__name__} that has no memory of its own")
    return tensor
