"""Triton's interpreter, with its gaps filled. Importing this needs Triton.

The interpreter is Triton's own front end over a builder that computes with NumPy. Triton switches
to that builder by patching `triton.language` for the whole process, which would break a kernel that
another thread is compiling. Here a kernel's text is given a `tl` of its own, and nothing is patched.
"""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype


class _Builder(InterpreterBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, debug=True, sanitize_overflow=False)
        self.failed: set[str] = set()

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            self.failed.add(message)

    def cast_impl(self, source: Any, target: Any) -> Any:
        """Triton truncates to bfloat16, whose bits it keeps in uint16, and mangles its subnormal numbers."""
        if source.dtype.scalar == tl.bfloat16:
            return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if target.scalar == tl.bfloat16:
            bits = source.data.view(np.uint32)
            nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return TensorHandle(np.where(np.isnan(source.data), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)
        return super().cast_impl(source, target)

    def create_fma(self, a: Any, b: Any, addend: Any) -> Any:
        """Triton rounds the product. A wider type holds that of two float32 numbers exactly."""
        result = a.data.astype(np.longdouble) * b.data + addend.data
        return TensorHandle(result.astype(addend.data.dtype), addend.dtype.scalar)

    # Triton makes atomics on floats of these two, on integers that it does not tell the builder are unsigned.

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


_BUILDER = _Builder()
_SEMANTIC = TritonSemantic(_BUILDER)
_LOCK = threading.Lock()  # The builder holds the running program's number and its failed assertions.


class _Tensor(tl.tensor):
    """A tensor whose operators use the builder above."""

    def __index__(self) -> int:
        return int(self.handle.data.item())

    def __bool__(self) -> bool:
        return bool(self.handle.data.item())


def _tensor(data: Any, element: Any, *, is_block: bool) -> _Tensor:
    return _Tensor(TensorHandle(data, element), tl.block_type(element, list(data.shape)) if is_block else element)


def _bound(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = builtin(*args, **kwargs | {"_semantic": _SEMANTIC})
        if not isinstance(result, tl.tensor) or result.handle is None:
            return result
        # The builder is not told which integers have a sign, and it labels a comparison with its operands' type.
        if result.dtype in (tl.uint8, tl.int1):
            result.handle = TensorHandle(result.handle.data.astype(_get_np_dtype(result.dtype)), result.dtype)
        result.__class__ = _Tensor
        return result

    return call


for _name, _method in inspect.getmembers(tl.tensor, tl.core.is_builtin):
    setattr(_Tensor, _name, _bound(_method))


def _reduce(block: _Tensor, axis: int, combine: Callable[..., _Tensor], keep_dims: bool) -> _Tensor:
    """By halves, as a GPU does. Triton's own calls `combine` once for each element."""
    assert keep_dims
    while block.handle.data.shape[axis] > 1:
        block = combine(*(_tensor(half, block.dtype, is_block=True) for half in np.split(block.handle.data, 2, axis)))
    return block


class _Libdevice:
    """The GPU's library of mathematical functions, computed in float64 and then rounded."""

    def __getattr__(self, name: str) -> Callable[..., _Tensor]:
        return functools.partial(self._apply, name)

    @staticmethod
    def _apply(name: str, *operands: _Tensor) -> _Tensor:
        arrays = [operand.handle.data.astype(np.float64) for operand in operands]
        if name in ("erf", "erfc"):  # NumPy has neither.
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                result = getattr(torch, name)(torch.from_numpy(arrays[0])).numpy()
        else:
            result = getattr(np, _NUMPY_NAMES.get(name, name))(*arrays)
        is_block = any(operand.type.is_block() for operand in operands)
        return _tensor(result.astype(operands[0].handle.data.dtype), operands[0].dtype, is_block=is_block)


_NUMPY_NAMES = {"pow": "power", "nearbyint": "rint"}
_NUMPY_NAMES |= {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"}
_LANGUAGE = {name: _bound(item) if tl.core.is_builtin(item) else item for name, item in vars(tl).items()}

# What a kernel's text runs in.
GLOBALS = {
    "triton": SimpleNamespace(jit=lambda function: function),
    "tl": SimpleNamespace(**_LANGUAGE | {"reduce": _reduce}),
    "libdevice": _Libdevice(),
}


def run(
    function: Callable[..., None],
    programs: Iterable[int],
    types: Sequence[str],
    args: Sequence[Any],
    constants: Sequence[int | str],
) -> set[str]:
    """Run the programs one after the other. Returns the messages of the assertions that failed."""
    elements = [tl.str_to_ty(name, None) for name in types]
    given = [_tensor(np.array([a], _get_np_dtype(e)), e, is_block=False) for a, e in zip(args, elements, strict=True)]
    fixed = [tl.str_to_ty(constant, None) if isinstance(constant, str) else constant for constant in constants]
    with _LOCK, np.errstate(all="ignore"):
        _BUILDER.failed = set()
        for program in programs:
            _BUILDER.grid_idx = (program, 0, 0)
            function(*given, *fixed)
        return _BUILDER.failed
