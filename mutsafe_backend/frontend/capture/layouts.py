"""Gives a tensor that is being traced another layout, by a copy that the later stages fuse away."""

import torch
from torch import Tensor

from ...compat import functionalization as functional
from ...compat.tensor_state import lazy_bits
from ...footprint import Footprint
from ...runtime.tensors import with_bits_toggled

aten = torch.ops.aten


def same_layout(first: Tensor, second: Tensor) -> bool:
    return Footprint.of(first).same_as(Footprint.of(second))


def same_form(first: Tensor, second: Tensor) -> bool:
    """Whether two values agree in layout and lazy bits, so that the views of one can be made of the other."""
    return same_layout(first, second) and lazy_bits(first) == lazy_bits(second)


def with_layout_of(model: Tensor, tensor: Tensor) -> Tensor:
    if same_layout(model, tensor):
        return tensor
    with functional.keeping_offsets():
        return aten.copy(model, tensor)


def with_bits_of(model: Tensor, tensor: Tensor) -> Tensor:
    """A copy of `tensor` with the layout and the lazy bits of `model`."""
    bits = lazy_bits(model)
    with functional.keeping_offsets():
        # A tensor toggled by its own bits shows its plain memory.
        return with_bits_toggled(aten.copy(with_bits_toggled(model, *bits), with_bits_toggled(tensor, *bits)), *bits)
