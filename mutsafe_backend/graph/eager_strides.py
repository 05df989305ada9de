"""Gives a traced result the strides that eager gives it.

Many fake kernels are chains of other operators, and order the dimensions as the last of those does. The
real kernel is asked instead, on miniatures of the operands whose dimensions lie in the same order.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.functionalization import by_name, returns_argument
from ..compat.operators import Operator, real_tensors
from ..compat.tensor_state import hint_of
from .layouts import in_order

# Beside the pointwise operators, those whose fake kernels are known to differ. Each needs a miniature that it accepts.
_ALSO_ASKED = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update
    binary_cross_entropy channel_shuffle floor_divide index_fill max_pool3d_with_indices native_group_norm normal
    reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
"""
_SPARE_GENERATOR = torch.Generator()


class _Miniature(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Unanswerable(Exception):
    """An argument has no miniature."""


def with_eager_strides(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> Any:
    parts = results if isinstance(results, tuple) and results else (results,)
    if not (_is_asked(operator) and isinstance(parts[0], Tensor) and parts[0].ndim > 1):
        return results
    try:
        first, arguments = _miniature(parts[0]), by_name(operator, args, kwargs).items()
        reals = _real_results(operator, tuple((name, _shrunk(name, value, first)) for name, value in arguments))
        corrected = tuple(map(_ordered_like, reals, parts))
    except _Unanswerable:
        return results
    if not corrected:
        return results
    return corrected if isinstance(results, tuple) else corrected[0]


def _ordered_like(real: _Miniature, result: Tensor) -> Tensor:
    traced = _miniature(result)
    long = [dim for dim, size in enumerate(traced.sizes) if size > 1]
    if 0 in traced.sizes or len(real.sizes) != result.ndim or any(real.sizes[dim] < 2 for dim in long):
        return result
    if sorted(long, key=real.strides.__getitem__) == sorted(long, key=traced.strides.__getitem__):
        return result
    return in_order(result, sorted(range(result.ndim), key=lambda dim: (-real.strides[dim], -real.sizes[dim])))


@functools.cache
def _is_asked(operator: Operator) -> bool:
    is_pointwise = torch.Tag.pointwise in operator.tags and torch.Tag.nondeterministic_seeded not in operator.tags
    is_known = is_pointwise or operator.overloadpacket.__name__ in _ALSO_ASKED.split()
    return is_known and operator.namespace == "aten" and not returns_argument(operator)


def _shrunk(name: str, argument: Any, result: _Miniature) -> Any:
    if isinstance(argument, Tensor):
        return _miniature(argument)
    if name == "padding":
        return (0,) * len(argument)
    if name in ("kernel_size", "stride", "dilation"):
        return (1,) * len(argument)
    if name == "groups":
        return min(_hint(argument), result.sizes[1])
    if name in ("N", "C", "HxW", "group"):
        return {"N": result.sizes[0], "C": result.sizes[1], "HxW": math.prod(result.sizes[2:]), "group": 1}[name]
    if name == "generator":
        return _SPARE_GENERATOR
    if isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool):
        return 1
    if isinstance(argument, list):
        raise _Unanswerable
    return argument


def _miniature(tensor: Tensor) -> _Miniature:
    """At most two elements along each dimension. Broadcasts, gaps and equal strides stay what they are."""
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
        raise _Unanswerable
    sizes, strides = ([_hint(number) for number in numbers] for numbers in (tensor.shape, tensor.stride()))
    small, previous, end, small_end = {0: 0}, 0, 1, 1
    for stride, size in sorted(zip(strides, sizes)):
        small.setdefault(stride, small_end + (stride != end))
        if stride and size > 1:
            if stride == previous:  # Eager breaks this tie by the sizes, which a miniature loses.
                raise _Unanswerable
            previous = stride
            end, small_end = stride * size, small[stride] * 2
        elif stride > end:
            end, small_end = -1, small[stride]
    return _Miniature(tuple(min(size, 2) for size in sizes), tuple(small[stride] for stride in strides), tensor.dtype)


def _hint(number: Any) -> int:
    if (hint := hint_of(number)) is None:
        raise _Unanswerable
    return hint


@functools.lru_cache(maxsize=1024)
def _real_results(operator: Operator, arguments: tuple[tuple[str, Any], ...]) -> tuple[_Miniature, ...]:
    def real(name: str, argument: Any) -> Any:
        if not isinstance(argument, _Miniature):
            return argument
        length = 1 + sum(argument.strides)
        memory = torch.full([length], name != "index", dtype=argument.dtype, device="cpu")
        return memory.as_strided(argument.sizes, argument.strides)

    with real_tensors():
        try:
            results = operator(**{name: real(name, value) for name, value in arguments})
        except (RuntimeError, ValueError, TypeError):
            return ()
        return tuple(map(_miniature, results if isinstance(results, tuple) else (results,)))
