"""Triton's NumPy builder, corrected where it computes otherwise than a GPU."""

import dataclasses
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


class Builder(InterpreterBuilder):
    """Records the messages of failed assertions in `failed`, where Triton's builder raises at the first."""

    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, debug=True, sanitize_overflow=False)
        self.failed: set[str] = set()

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            self.failed.add(message)

    def cast_impl(self, source: Any, target: Any) -> Any:
        """Casts to bfloat16 by rounding. Triton keeps its bits in uint16, truncates, and mangles subnormal numbers."""
        if source.dtype.scalar == tl.bfloat16:
            return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if target.scalar == tl.bfloat16:
            bits = source.data.view(np.uint32)
            nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return TensorHandle(np.where(np.isnan(source.data), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)
        return super().cast_impl(source, target)

    def create_dot(self, a: Any, b: Any, *rest: Any) -> Any:
        """Widens bfloat16 first. Triton's builder would multiply its bits."""
        a, b = (self.cast_impl(each, tl.float32) if each.dtype.scalar == tl.bfloat16 else each for each in (a, b))
        return super().create_dot(a, b, *rest)

    def create_fma(self, a: Any, b: Any, addend: Any) -> Any:
        """Multiplies in a wider type, which is exact for float32. Triton's builder rounds the product."""
        result = a.data.astype(np.longdouble) * b.data + addend.data
        return TensorHandle(result.astype(addend.data.dtype), addend.dtype.scalar)

    # Triton builds its float atomics from the next two, on integers that it does not tell the builder are unsigned.

    def create_lshr(self, bits: Any, count: Any) -> Any:
        shifted = _unsigned(bits).data >> count.data.astype(np.uint8)
        return TensorHandle(shifted.view(bits.data.dtype), bits.dtype)

    def create_atomic_rmw(self, operation: Any, pointer: Any, term: Any, *rest: Any) -> Any:
        given = _unsigned(term) if operation.name in ("UMIN", "UMAX") else term
        earlier = super().create_atomic_rmw(operation, pointer, given, *rest)
        return TensorHandle(earlier.data.view(term.data.dtype), term.dtype)


def _unsigned(integers: Any) -> Any:
    size = integers.data.itemsize
    return TensorHandle(integers.data.view(f"u{size}"), tl.dtype(f"uint{8 * size}"))
