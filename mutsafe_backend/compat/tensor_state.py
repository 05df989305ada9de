"""What a tensor keeps to itself: its storage's identity, its version, its base, its inner tensors."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._prims_common import are_strides_like_channels_last_or_false, suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = ["FakeTensor", "suggest_memory_format"]

StorageKey = int

# Takes a sequence of tensors, and skips those made in inference mode.
bump_versions = torch._C._increment_version

# Inside it, views are not recorded as views and writes bump no version.
untracked = torch._C._AutoDispatchBelowADInplaceOrView


def storage_key(value: Any) -> StorageKey | None:
    """A key that two live tensors share exactly when they share a storage, or None for a value without one."""
    if isinstance(value, Tensor) and value.layout == torch.strided and torch._C._has_storage(value):
        return torch._C._storage_address(value)  # type: ignore[attr-defined]
    return None


def storage_keys(value: Any) -> list[StorageKey | None]:
    return [storage_key(tensor) for tensor in inner_tensors(value)]


def is_wrapper(value: Any) -> bool:
    """Whether a value is made of other tensors: a wrapper subclass, or a list such as compiled autograd passes."""
    return isinstance(value, list | tuple) or is_traceable_wrapper_subclass(value)


def inner_tensors(value: Any) -> list[Tensor]:
    """The tensors that hold a value's memory: itself, those it wraps, or none."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in inner_tensors(each)]
    if is_traceable_wrapper_subclass(value):
        return [tensor for name in value.__tensor_flatten__()[0] for tensor in inner_tensors(getattr(value, name))]
    return [] if storage_key(value) is None else [value]


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def autograd_base(tensor: Tensor) -> Tensor:
    """The tensor whose history a write to this one changes."""
    return tensor if tensor._base is None else tensor._base


def hint_of(number: Any) -> int | None:
    """The value that a size has in the call being compiled. None if it depends on data."""
    return cast(int | None, number.node.hint) if isinstance(number, torch.SymInt) else number


def is_autograd_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def only_forwards_gradients(tensor: Tensor) -> bool:
    """Whether a tensor is its own autograd base, or a view whose gradient goes there unseen and unchanged."""
    base = tensor._base
    return base is None or (
        (tensor.dtype, tensor.requires_grad) == (base.dtype, base.requires_grad)
        and not (tensor.retains_grad or tensor._backward_hooks)
        and torch._C._autograd._get_creation_meta(tensor) == torch._C._autograd.CreationMeta.DEFAULT
    )


def looks_channels_last(sizes: Sequence[Any], strides: Sequence[Any]) -> bool:
    """Whether convolutions take this layout for channels-last. The strides of dimensions of size 1 count too."""
    return are_strides_like_channels_last_or_false(sizes, strides)


def lazy_bits(tensor: Tensor) -> tuple[bool, bool]:
    """Whether the tensor's elements are the conjugates, and the negatives, of what its memory holds."""
    return tensor.is_conj(), tensor.is_neg()


def copy_lazy_bits(target: Tensor, source: Tensor) -> None:
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())
