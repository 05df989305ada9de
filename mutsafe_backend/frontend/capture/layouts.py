"""Gives a tensor that is being traced another layout, by a copy that the later stages fuse away."""

import torch
from torch import Tensor

from ...compat import functionalization as functional
from ...footprint import Footprint

aten = torch.ops.aten


def same_layout(first: Tensor, second: Tensor) -> bool:
    return Footprint.of(first).same_as(Footprint.of(second))


def with_layout_of(model: Tensor, tensor: Tensor) -> Tensor:
    if same_layout(model, tensor):
        return tensor
    with functional.keeping_offsets():
        return aten.copy(model, tensor)


def lazy_bits(tensor: Tensor) -> tuple[bool, bool]:
    """Whether the tensor's elements are the conjugates, and the negatives, of what its memory holds."""
    return tensor.is_conj(), tensor.is_neg()


def toggled(tensor: Tensor, bits: tuple[bool, bool]) -> Tensor:
    """A view with these lazy bits flipped. A tensor toggled by its own bits shows its plain memory."""
    tensor = aten._conj(tensor) if bits[0] else tensor
    return aten._neg_view(tensor) if bits[1] else tensor


def with_bits_of(model: Tensor, tensor: Tensor) -> Tensor:
    """A copy of `tensor` with the layout and the lazy bits of `model`."""
    bits = lazy_bits(model)
    with functional.keeping_offsets():
        return toggled(aten.copy(toggled(model, bits), toggled(tensor, bits)), bits)
