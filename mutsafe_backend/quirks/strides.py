"""Fixes that give a traced result the strides that eager gives it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.operators import Operator
from ..compat.tensor_state import looks_channels_last
from .kernel_probe import CannotProbe, ProbeTensor, probe_tensor, real_results

aten = torch.ops.aten


def contiguous(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Tensor:
    return in_order(result, range(result.ndim))


def as_probed(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> Any:
    """The results, with their dimensions in the order that the real kernel chooses. It must accept probe tensors."""
    parts = results if isinstance(results, tuple) else (results,)
    if not isinstance(parts[0], Tensor) or parts[0].ndim <= 1:
        return results
    try:
        corrected = tuple(map(_ordered_like, real_results(operator, args, kwargs) or (), parts))
    except CannotProbe:
        return results
    if len(corrected) != len(parts):
        return results
    return corrected if isinstance(results, tuple) else corrected[0]


def _ordered_like(real: ProbeTensor, result: Tensor) -> Tensor:
    traced = probe_tensor(result)
    long = [dim for dim, size in enumerate(traced.sizes) if size > 1]
    if 0 in traced.sizes or len(real.sizes) != result.ndim or any(real.sizes[dim] < 2 for dim in long):
        return result
    is_in_order = sorted(long, key=real.strides.__getitem__) == sorted(long, key=traced.strides.__getitem__)
    looks_alike = looks_channels_last(real.sizes, real.strides) == looks_channels_last(traced.sizes, traced.strides)
    if is_in_order and (looks_alike or len(long) == result.ndim):
        return result
    return in_order(result, sorted(range(result.ndim), key=lambda dim: (-real.strides[dim], -real.sizes[dim])))


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A copy of the tensor, with its dimensions in this order in memory."""
    return aten.copy(aten.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device), tensor)
