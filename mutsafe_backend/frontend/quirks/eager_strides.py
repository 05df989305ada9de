"""Gives a traced result the strides that eager gives it.

Many fake kernels are chains of other operators, and order the dimensions as the last of those does. The
real kernel is asked instead, on miniatures of the operands whose dimensions lie in the same order.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.functionalization import returns_argument
from ...compat.kernel_probe import CannotProbe, ProbeTensor, probe_tensor, real_results
from ...compat.operators import Operator
from ...compat.tensor_state import looks_channels_last
from ..capture.layouts import in_order

# Beside the pointwise operators, those whose fake kernels are known to differ. Each must accept probe tensors.
# The real kernel runs on the CPU, so the first list has the operators whose strides are the same on a GPU.
_ASKED = """
    binary_cross_entropy floor_divide isin nll_loss2d_forward normal poisson _standard_gamma
    upsample_bilinear2d upsample_trilinear3d
"""
_ASKED_ON_CPU = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
    channel_shuffle native_channel_shuffle flip index_fill log_sigmoid_forward max_pool3d_with_indices
    native_group_norm rrelu_with_noise reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
"""
# Their fake kernels keep channels last, as the CPU does.
_CONTIGUOUS_ON_CUDA = (torch.ops.aten.channel_shuffle.default, torch.ops.aten.pixel_unshuffle.default)


def with_eager_strides(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> Any:
    if operator in _CONTIGUOUS_ON_CUDA and results.is_cuda:
        return in_order(results, range(results.ndim))
    parts = results if isinstance(results, tuple) and results else (results,)
    if not (isinstance(parts[0], Tensor) and _is_asked(operator, parts[0].is_cpu) and parts[0].ndim > 1):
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


@functools.cache
def _is_asked(operator: Operator, on_cpu: bool) -> bool:
    is_pointwise = torch.Tag.pointwise in operator.tags and torch.Tag.nondeterministic_seeded not in operator.tags
    name = operator.overloadpacket.__name__
    is_known = is_pointwise or name in _ASKED.split() or (on_cpu and name in _ASKED_ON_CPU.split())
    return is_known and operator.namespace == "aten" and not returns_argument(operator)
