"""The rule that all elementwise operators share.

Each operator is a function on scalar expressions. `Elementwise` does the broadcasting and the type promotion
around it, and the foreach rules reuse the same functions.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...compat.operators import real_tensors
from ...ir.expr import Expr, const
from ...ir.index import Symbolic
from ...ir.layout import axes
from ...ir.values import View
from ..builder import Builder, Number, arithmetic_type, fits
from ..table import aten, require, rule

Function = Callable[..., Expr]

_TENSOR_OVERLOADS = {"default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"}
_TENSOR_OVERLOADS |= {"Tensor_mode", "Scalar_mode"}


@dataclass(frozen=True)
class Context:
    """What a function may need to know about a call, beside the elements of its operands."""

    b: Builder
    operands: Sequence[Any]
    dtype: torch.dtype  # The type that the operands are promoted to.

    def rounded(self, x: Expr) -> Expr:
        """`x` rounded to the operands' type, as a kernel that computes in half precision rounds each step."""
        return x.rounded(self.dtype)


@dataclass(frozen=True)
class Elementwise:
    function: Function
    compares: bool = False  # It computes in the operands' common type, not in the result's.
    rounds_scalars: bool = False  # Eager converts scalar operands to the tensors' half-precision type.
    wraps_scalars: bool = False  # Eager makes a tensor of a number, without asking whether it fits the type.
    conditions: tuple[int, ...] = ()  # Positions of the operands that stay bool.
    is_logical: bool = False  # It takes bool as it is; the others count it as a small integer.
    takes_context: bool = False  # `function` takes a `Context` first.

    def compute(self, b: Builder, out: View, operands: Sequence[Any], keywords: dict[str, Any]) -> Expr:
        at = axes(out.sizes)
        common = _common_type(operands) if self.compares else out.dtype
        working = torch.uint8 if common == torch.bool and not self.is_logical else arithmetic_type(common)

        def element(place: int | None, operand: Any) -> Any:
            if operand is None or isinstance(operand, str):
                return operand
            if place in self.conditions:
                return b.load(operand, at, torch.bool)
            require(fits(operand, common) or (place in (0, 1) and (self.wraps_scalars or self.compares)))
            keeps_precision = common.is_floating_point and self._keeps_precision(b, place, operand)
            return b.converted(operand, at, working if keeps_precision else common).to(working)

        context = [Context(b, operands, common)] if self.takes_context else []
        named = {name: element(None, operand) for name, operand in keywords.items()}
        return self.function(*context, *(element(place, operand) for place, operand in enumerate(operands)), **named)

    def _keeps_precision(self, b: Builder, place: int | None, operand: Any) -> bool:
        """Whether the operand is a scalar that a half-precision kernel reads in float32."""
        if self.rounds_scalars:
            return False
        if b.device.type == "cpu":
            return place != 0 and (not isinstance(operand, View) or operand.ndim == 0)
        return not isinstance(operand, View) or (self.wraps_scalars and is_host_scalar(operand))


ELEMENTWISE: dict[str, Elementwise] = {}
ON_CUDA: dict[str, Elementwise] = {}  # The operators whose CUDA kernels compute otherwise.


def elementwise(*names: str, **properties: Any) -> Callable[[Function], Function]:
    """Register a function for the overloads `name.overload`, or for all pointwise overloads of `name`."""

    def register(function: Function) -> Function:
        for name in names:
            packet_name = name.partition(".")[0]
            ELEMENTWISE[packet_name] = Elementwise(function, **properties)
            rule(*pointwise_overloads(name))(functools.partial(lower_elementwise, packet_name))
        return function

    return register


def pointwise_overloads(name: str) -> list[Any]:
    packet_name, _, chosen = name.partition(".")
    packet = getattr(aten, packet_name)
    return [getattr(packet, each) for each in ([chosen] if chosen else _TENSOR_OVERLOADS & set(packet.overloads()))]


def lower_elementwise(name: str, b: Builder, /, *operands: Any, **keywords: Any) -> Expr:
    return kernel_for(name, b.device).compute(b, b.out, operands, keywords)


def kernel_for(name: str, device: torch.device) -> Elementwise:
    return ON_CUDA[name] if device.type == "cuda" and name in ON_CUDA else ELEMENTWISE[name]


def is_host_scalar(operand: Any) -> bool:
    """Whether an operand of a GPU kernel is a number or a CPU tensor, which the kernel gets as an argument."""
    return not isinstance(operand, View) or operand.value.device.type == "cpu"


def _common_type(operands: Sequence[Any]) -> torch.dtype:
    def example(operand: Any) -> Any:
        if isinstance(operand, View):
            return _example_tensor(operand.dtype, min(operand.ndim, 1))
        if isinstance(operand, Number):
            return const(0, operand.dtype).number
        return 0 if isinstance(operand, Symbolic) else operand

    with real_tensors():
        return torch.result_type(example(operands[0]), example(operands[-1]))


@functools.cache
def _example_tensor(dtype: torch.dtype, ndim: int) -> torch.Tensor:
    return torch.empty((1,) * ndim, dtype=dtype, device="meta")
