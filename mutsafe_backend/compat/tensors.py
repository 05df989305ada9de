"""The quickest ways that torch has to make a tensor from Python."""

import torch
from torch._C._dynamo import guards

from .tensor_state import storage_key

# alias(tensor, sizes, strides, offset): `offset` counts from the tensor's first element, and autograd sees no view.
alias = guards._reinterpret_tensor  # type: ignore[attr-defined]
# empty_on_cpu(sizes, strides, dtype)
empty_on_cpu = guards._empty_strided_cpu  # type: ignore[attr-defined]
toggle_conjugate = torch._conj
toggle_negative = torch._neg_view
is_zero_placeholder = torch.Tensor._is_zerotensor  # Autograd's lazy zeros, which have no memory.
_use_count = torch.Tensor._use_count  # type: ignore[attr-defined]


def is_only_tensor_on_its_memory(tensor: torch.Tensor) -> bool:
    """Whether nothing in C++ holds the tensor or its storage, and that storage is torch's own and all of it."""
    key = storage_key(tensor)
    if key is None or _use_count(tensor) != 1 or torch._C._storage_Use_Count(key) != 1:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() == tensor.nbytes
