"""Helpers that a launcher calls to make views, copy tensors, check library results and raise failed checks."""

from collections.abc import Sequence

import torch

from ..compat.tensors import is_zero_placeholder, toggle_conjugate, toggle_negative
from ..errors import WrongFakeKernel
from .memory import Use, with_memory

__all__ = ["conform", "copy_elements", "raise_failed", "view", "with_bits_toggled"]

Sizes = tuple[int, ...]


def conform(
    tensor: torch.Tensor, sizes: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device | None, source: str
) -> torch.Tensor:
    """Returns `tensor` as plain memory with these strides, and raises if it is not otherwise as it was traced.

    Operators do not always return their traced strides. `device` is where a kernel will read the tensor, if any does.
    """
    if tensor.shape != sizes or tensor.dtype != dtype:
        raise WrongFakeKernel(
            f"{source} is a {tensor.dtype} tensor of shape {tuple(tensor.shape)}, but was traced as a {dtype} tensor "
            f"of shape {sizes}. If it comes from a custom operator, its fake implementation is wrong"
        )
    if device and tensor.device != device:
        raise WrongFakeKernel(
            f"{source} is on the device {tensor.device}, but was traced on {device}. "
            "If it comes from a custom operator, its fake implementation is wrong"
        )
    has_strides = all(size == 1 or real == traced for size, real, traced in zip(sizes, tensor.stride(), strides))
    is_lazy = tensor.is_conj() or tensor.is_neg() or is_zero_placeholder(tensor)
    if tensor.numel() == 0 or (has_strides and not is_lazy):
        return tensor
    result = torch.empty_strided(sizes, strides, dtype=dtype, device=tensor.device)
    copy_elements(result, with_memory(tensor, Use(source)))
    return result


def copy_elements(target: torch.Tensor, source: torch.Tensor) -> None:
    """Does `target.copy_(source)`, also for an expanded `target`, which `copy_` refuses."""
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride())):
        if stride == 0 and size > 1:
            target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)


def with_bits_toggled(tensor: torch.Tensor, conjugate: bool, negative: bool) -> torch.Tensor:
    tensor = toggle_conjugate(tensor) if conjugate else tensor
    return toggle_negative(tensor) if negative else tensor


def view(buffer: torch.Tensor, sizes: Sizes, strides: Sizes, offset: int, dtype: torch.dtype) -> torch.Tensor:
    """A view that shares the buffer's version counter. `offset` counts from the buffer's first element."""
    start = buffer.storage_offset() * buffer.itemsize
    if dtype != buffer.dtype:
        # Only whole elements, aligned for both types, can be viewed as another type; none at all always can.
        buffer = buffer.as_strided((0,), (1,), 0).view(dtype)
    return buffer.as_strided(sizes, strides, start // dtype.itemsize + offset)


def raise_failed(checks: Sequence[Sequence[tuple[type[Exception], str]]], failed: int) -> None:
    """Raises for the first check in the mask `failed`. The bits above that mask count which batch's checks it means."""
    if failed < 0:
        raise MemoryError("a kernel could not allocate its scratch memory")
    error, message = checks[failed >> 32][(failed & -failed).bit_length() - 1]
    raise error(message)
