"""Gives a tensor that is being traced another layout, by a copy that the later stages fuse away."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..compat import functionalization as functional
from .footprint import Footprint

aten = torch.ops.aten


def same_layout(first: Tensor, second: Tensor) -> bool:
    return Footprint.of(first).same_as(Footprint.of(second))


def with_layout_of(model: Tensor, tensor: Tensor) -> Tensor:
    if same_layout(model, tensor):
        return tensor
    with functional.keeping_offsets():
        return aten.copy(model, tensor)


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The same elements, with the dimensions in this order in memory."""
    return aten.copy(aten.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device), tensor)
