"""The quickest ways that torch has to make a tensor from Python."""

import torch
from torch._C._dynamo import guards

from .tensor_state import storage_key as storage_key

# alias(tensor, sizes, strides, offset): `offset` counts from the tensor's first element, and autograd sees no view.
alias = guards._reinterpret_tensor  # type: ignore[attr-defined]
# empty_on_cpu(sizes, strides, dtype)
empty_on_cpu = guards._empty_strided_cpu  # type: ignore[attr-defined]
toggle_conjugate = torch._conj
toggle_negative = torch._neg_view
is_zero_placeholder = torch.Tensor._is_zerotensor  # Autograd's lazy zeros, which have no memory.
