"""Operators that make a tensor from numbers."""

from typing import Any

import torch

from ...compat.operators import real_tensors
from ...ir.expr import Expr, const, position
from ...ir.index import Index
from ...ir.layout import axes
from ...ir.values import View
from ..builder import Builder, arithmetic_type
from ..table import aten, require, require_unpinned, rule
from .casts import cast
from .cuda import multiply_add


def _filled(b: Builder, value: Any, options: dict[str, Any]) -> Expr:
    require_unpinned(options)
    return cast(b, b.load(value, ()), b.out.dtype) if isinstance(value, View) else b.load(value, (), b.out.dtype)


@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
def _zeros(b: Builder, *shape: Any, **options: Any) -> Expr:
    return _filled(b, 0, options)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def _ones(b: Builder, *shape: Any, **options: Any) -> Expr:
    return _filled(b, 1, options)


@rule(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill.Scalar, aten.fill.Tensor)
def _full(b: Builder, *shape_then_value: Any, **options: Any) -> Expr:
    return _filled(b, shape_then_value[-1], options)


@rule(aten.empty_like, aten.new_empty, aten.new_empty_strided)
def _empty(b: Builder, *shape: Any, **options: Any) -> View:
    """Allocate the result. As a library call, the operator would keep its operand in memory just for the shape."""
    require_unpinned(options)
    return b.allocate(b.out.value).whole()


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(b: Builder, *limits: Any, **options: Any) -> Expr:
    require_unpinned(options)
    start, step = (limits[0] if len(limits) > 1 else 0), (limits[2] if len(limits) > 2 else 1)
    (i,) = axes(b.out.sizes)
    is_on_cpu, is_float = b.device.type == "cpu", b.out.dtype.is_floating_point
    if isinstance(start, Index) and isinstance(step, Index) and (is_on_cpu or not is_float or (start, step) == (0, 1)):
        return position(start + i * step)
    require(is_float)
    dtype = torch.float64 if is_on_cpu else arithmetic_type(b.out.dtype)
    return multiply_add(b, position(i).to(dtype), b.load(step, (), dtype), b.load(start, (), dtype))


def literal(b: Builder, tensor: torch.Tensor) -> Expr:
    """The element of a one-element constant."""
    with real_tensors():
        return const(tensor.item(), b.out.dtype)
