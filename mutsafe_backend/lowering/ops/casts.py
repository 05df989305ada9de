"""Operators that copy a tensor's elements one for one, perhaps into another type."""

import functools
import math
from typing import Any

import torch

from ...compat.operators import real_tensors
from ...ir.expr import INTEGER_TYPES, Expr, apply, const, where
from ...ir.layout import axes
from ...ir.values import View
from ..builder import NUMBER_TYPES, Builder, arithmetic_type
from ..table import aten, prims, require_unpinned, rule


@rule(aten.clone, aten._to_copy, aten.lift_fresh_copy)
def _convert(b: Builder, x: Any, *dtype: Any, **options: Any) -> Expr:
    require_unpinned(options)
    if not isinstance(x, View):  # Under `vmap`, a Python number is converted as if it were a tensor.
        return cast(b, b.load(x, (), NUMBER_TYPES.get(type(x))), b.out.dtype)
    b.history.note_copy(b.out.value, x)
    return cast(b, b.load(x, axes(b.out.sizes)), b.out.dtype)


@rule(prims.convert_element_type)
def _convert_element_type(b: Builder, x: View, dtype: torch.dtype) -> Expr:
    """Lower a cast, and note the source of a dynamic float, which Dynamo passes as a float64 tensor and rounds here."""
    if x.ndim == 0 and x.dtype == torch.float64:
        b.history.dynamic_floats[b.out] = b.history.dynamic_floats.get(x, x)
    return _convert(b, x)


@rule(aten.copy)
def _copy(b: Builder, target: View, source: View, non_blocking: bool) -> Expr:
    return _convert(b, source)


def cast(b: Builder, x: Expr, dtype: torch.dtype) -> Expr:
    """`x` converted as `Tensor.to` converts it.

    C and Triton leave a float outside an integer's range undefined, and do not fold a constant one to what the
    hardware gives. So the hardware's answers are spelled out.
    """
    if not (x.dtype.is_floating_point and dtype in INTEGER_TYPES):
        return x.to(dtype)
    x, is_on_cpu = x.to(arithmetic_type(x.dtype)), b.device.type == "cpu"
    # Eager converts to uint8 by way of int64. A float32 beyond int32 has no low byte, so for it int32 serves.
    is_wide = dtype == torch.int64 or (dtype == torch.uint8 and (x.dtype == torch.float64 or not is_on_cpu))
    step = torch.int64 if is_wide else torch.int32
    above, below, nan = _host_overflows(x.dtype, dtype) if is_on_cpu else _gpu_overflows(x.dtype, step)
    beyond = where(x > 0, const(above, step), where(x < 0, const(below, step), nan))
    return where(apply("abs", x) < -torch.iinfo(step).min, x.to(step), beyond).to(dtype)


@functools.cache
def _host_overflows(source: torch.dtype, target: torch.dtype) -> list[int]:
    """What this processor makes of a number above the range, of one below it, and of NaN."""
    with real_tensors():
        return torch.tensor([math.inf, -math.inf, math.nan], dtype=source, device="cpu").to(target).tolist()


def _gpu_overflows(source: torch.dtype, target: torch.dtype) -> list[int]:
    """What PTX's `cvt` makes of a number above the range, of one below it, and of NaN."""
    limits = torch.iinfo(target)
    return [limits.max, limits.min, limits.min if 8 in (source.itemsize, target.itemsize) else 0]
