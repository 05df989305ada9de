"""Foreach operators, as their single-tensor forms applied to each tensor in turn."""

from typing import Any

from ...ir.expr import Expr, const
from ...ir.layout import axes
from ...ir.values import View
from ..builder import Builder, Over
from ..table import Rule, aten, require, rule
from . import activations, division, pointwise  # noqa: F401  (They fill the table of single-tensor forms.)
from .casts import cast
from .cuda import multi_tensor_kernel
from .elementwise import ELEMENTWISE, kernel_for
from .reductions import vector_norm

_OVERLOADS = {"default", "List", "Scalar", "ScalarList", "ScalarAndTensor", "Tensor"}


def _each(name: str) -> Rule:
    def lower(b: Builder, *operands: Any, **keywords: Any) -> list[Expr]:
        # A lone tensor is a scalar for all; one with dimensions holds a scalar for each, on the CPU.
        require(all(operand.ndim == 0 for operand in operands if isinstance(operand, View)))
        single = multi_tensor_kernel(name, b, operands) or kernel_for(name, b.device)
        return [
            single.compute(b, out, [item[i] if isinstance(item, list) else item for item in operands], keywords)
            for i, out in enumerate(b.results)
            if out
        ]

    return lower


for _name in ELEMENTWISE:
    if _packet := getattr(aten, f"_foreach_{_name}", None):
        rule(*(getattr(_packet, overload) for overload in _OVERLOADS.intersection(_packet.overloads())))(_each(_name))


@rule(aten._foreach_copy)
def _copy(b: Builder, targets: list[View], sources: list[View], non_blocking: bool) -> list[Expr]:
    return [cast(b, b.load(source, axes(target.sizes)), target.dtype) for target, source in zip(targets, sources)]


@rule(aten._foreach_zero)
def _zero(b: Builder, targets: list[View]) -> list[Expr]:
    return [const(0, target.dtype) for target in targets]


@rule(aten._foreach_norm.Scalar)
def _norm(b: Builder, tensors: list[View], order: Any, dtype: Any) -> list[Over]:
    return [vector_norm(b, x, order, None, False, dtype=dtype) for x in tensors]
