"""The `tl` and `libdevice` that an interpreted kernel sees.

Triton switches to its NumPy builder by patching `triton.language` for the whole process, which would break a kernel
that another thread is compiling. Here a kernel's text is given a `tl` of its own, and nothing is patched. It has
Triton's built-in functions, and reductions and scans in the forms that the emitter prints.
"""

import functools
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle

from .builder import Builder

BUILDER = Builder()
_SEMANTIC = TritonSemantic(BUILDER)


class _Tensor(tl.tensor):
    """A Triton tensor whose operators compute with `BUILDER`."""

    def __index__(self) -> int:
        return int(self.handle.data.item())

    def __bool__(self) -> bool:
        return bool(self.handle.data.item())


def _tensor(data: Any, element: Any, *, is_block: bool) -> _Tensor:
    return _Tensor(TensorHandle(data, element), tl.block_type(element, list(data.shape)) if is_block else element)


def _numpy_type(element: Any) -> Any:
    """The type in which the builder keeps an integer, a pointer, or a float other than bfloat16."""
    return np.uint64 if element.is_ptr() else np.bool_ if element == tl.int1 else element.name.replace("fp", "float")


def _bound(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """A built-in function of `triton.language`, made to compute with `BUILDER`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = builtin(*args, **kwargs | {"_semantic": _SEMANTIC})
        if not isinstance(result, tl.tensor) or result.handle is None:
            return result
        # The builder is not told which integers have a sign, and it labels a comparison with its operands' type.
        if result.dtype in (tl.uint8, tl.int1):
            result.handle = TensorHandle(result.handle.data.astype(_numpy_type(result.dtype)), result.dtype)
        result.__class__ = _Tensor
        return result

    return call


for _name, _method in inspect.getmembers(tl.tensor, tl.core.is_builtin):
    setattr(_Tensor, _name, _bound(_method))


def scalar(value: Any, type_name: str) -> _Tensor:
    """A run-time argument of a kernel."""
    element = tl.str_to_ty(type_name, None)
    return _tensor(np.array([value], _numpy_type(element)), element, is_block=False)


def _combined(combine_fn: Callable[..., Any], element: Any, earlier: Any, later: Any) -> Any:
    """`combine_fn` of two whole arrays. Triton's own interpreter calls it once for each element."""
    result = combine_fn(*(_tensor(array, element, is_block=True) for array in (earlier, later)))
    if result.dtype != element:
        raise TypeError(f"{combine_fn.__name__} must return the type of its operands")
    return result.handle.data


def _reduce(block: _Tensor, axis: int, combine_fn: Callable[..., Any], keep_dims: Literal[True]) -> _Tensor:
    """`tl.reduce`, which combines the two halves of the axis until one element is left, as a GPU does."""
    assert keep_dims
    array = block.handle.data
    while array.shape[axis] > 1:
        array = _combined(combine_fn, block.dtype, *np.split(array, 2, axis))
    return _tensor(array.copy(), block.dtype, is_block=True)


def _associative_scan(block: _Tensor, axis: int, combine_fn: Callable[..., Any]) -> _Tensor:
    """`tl.associative_scan`, which combines elements that lie 1, 2, 4, ... apart, as the lanes of a warp do."""
    array = block.handle.data.swapaxes(axis, -1)
    for distance in (1 << step for step in range(array.shape[-1].bit_length() - 1)):
        # A block's sizes must be powers of two, so the first elements are combined too, and then put back.
        combined = _combined(combine_fn, block.dtype, np.roll(array, distance, -1), array)
        array = np.concatenate([array[..., :distance], combined[..., distance:]], -1)
    return _tensor(array.swapaxes(axis, -1).copy(), block.dtype, is_block=True)


class _Libdevice:
    """The GPU's library of mathematical functions, computed in float64 and then rounded."""

    def __getattr__(self, name: str) -> Callable[..., _Tensor]:
        return functools.partial(self._apply, name)

    @staticmethod
    def _apply(name: str, *operands: _Tensor) -> _Tensor:
        arrays = [operand.handle.data.astype(np.float64) for operand in operands]
        if name in ("erf", "erfc"):  # NumPy has neither.
            result = np.vectorize(getattr(math, name), otypes=[np.float64])(*arrays)
        else:
            result = getattr(np, _NUMPY_NAMES.get(name, name))(*arrays)
        is_block = any(operand.type.is_block() for operand in operands)
        return _tensor(result.astype(operands[0].handle.data.dtype), operands[0].dtype, is_block=is_block)


_NUMPY_NAMES = {"pow": "power", "nearbyint": "rint"}
_NUMPY_NAMES |= {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"}


_BUILTINS = {name: _bound(item) if tl.core.is_builtin(item) else item for name, item in vars(tl).items()}

# What a kernel's text runs in.
GLOBALS = {
    "triton": SimpleNamespace(jit=lambda function: function),
    "tl": SimpleNamespace(**_BUILTINS | {"reduce": _reduce, "associative_scan": _associative_scan}),
    "libdevice": _Libdevice(),
}
