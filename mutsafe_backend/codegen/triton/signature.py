"""A kernel's parameters, named by position so that equal kernels have equal text."""

import torch

from ...ir.expr import Scalar
from ...ir.index import Atom, Index, Lookup, Symbol, leaves_of
from ...ir.values import Value
from ...schedule.gpu.nest import Nest, accesses

_TYPES = {
    **{torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"},
    **{torch.bool: "i1", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16"},
    **{torch.int32: "i32", torch.int64: "i64"},
}


class Signature:
    """A kernel's parameters: pointers, then integers, then scalars, then what is fixed when the kernel is compiled."""

    def __init__(self, nest: Nest) -> None:
        kernel = nest.kernel
        self.element_types = {access.value: access.dtype for access in reversed(accesses(kernel))}
        self.pointers: dict[Value, str] = {value: f"p{n}" for n, value in enumerate(kernel.values)}
        self.lengths = nest.lengths
        self.symbols: dict[Atom, str] = {symbol: f"s{n}" for n, symbol in enumerate(_symbols_in_text(nest))}
        self.scalars: dict[Scalar, str] = {scalar: f"k{n}" for n, scalar in enumerate(kernel.scalars)}
        self.constants = ("INDEX", *(nest.width(axis).name for axis in nest.axes))

    @property
    def integers(self) -> list[Index]:
        return [*(axis.extent for axis in self.lengths), *self.symbols]

    @property
    def names(self) -> list[str]:
        return [
            *self.pointers.values(),
            *map(str, self.lengths.values()),
            *self.symbols.values(),
            *self.scalars.values(),
        ]

    def types(self, index_type: str) -> tuple[str, ...]:
        return (
            *(f"*{_TYPES[self.element_types[value]]}" for value in self.pointers),
            *[index_type] * len(self.integers),
            *("fp64" if scalar.dtype.is_floating_point else "i64" for scalar in self.scalars),
        )


def evaluated_indices(nest: Nest) -> list[Index]:
    """Every index that the kernel's text computes, but for the lengths of its axes."""
    indices = [*nest.kernel.indices, *nest.hidden_extents]
    indices += [partial.result.layout.strides[0] for partial in nest.kernel.partials]
    return indices + [leaf.extent for index in indices for leaf in leaves_of(index) if isinstance(leaf, Lookup)]


def _symbols_in_text(nest: Nest) -> list[Symbol]:
    leaves = (leaf for index in evaluated_indices(nest) for leaf in leaves_of(index))
    return list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Symbol)))
