"""The `tl` and `libdevice` that an interpreted kernel sees.

Triton switches to its NumPy builder by patching `triton.language` for the whole process, which would break a kernel
that another thread is compiling. Here a kernel's text is given a `tl` of its own, and nothing is patched.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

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


class _Operands:
    """The block, or tuple of blocks, that a reduction or a scan combines.

    Triton's own interpreter calls `combine_fn` once for each element. Here it gets whole arrays.
    """

    def __init__(self, blocks: _Tensor | Sequence[_Tensor], combine_fn: Callable[..., Any]) -> None:
        self._is_tuple, self._combine_fn = not isinstance(blocks, tl.tensor), combine_fn
        self._types = [block.dtype for block in _listed(blocks)]
        self.arrays = [block.handle.data for block in _listed(blocks)]
        if len({array.shape for array in self.arrays}) > 1:
            raise ValueError("the operands of a reduction or a scan must have one shape")

    def combined(self, earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        results = _listed(self._combine_fn(*self._blocks(earlier), *self._blocks(later)))
        if [result.dtype for result in results] != self._types:
            raise TypeError(f"{self._combine_fn.__name__} must return the types of its operands")
        return [np.broadcast_to(result.handle.data, later[0].shape) for result in results]

    def result(self, arrays: Sequence[Any]) -> Any:
        blocks = self._blocks([array.copy() for array in arrays])
        return tuple(blocks) if self._is_tuple else blocks[0]

    def _blocks(self, arrays: Sequence[Any]) -> list[_Tensor]:
        return [_tensor(np.atleast_1d(a), element, is_block=a.ndim > 0) for a, element in zip(arrays, self._types)]


def _listed(blocks: Any) -> list[_Tensor]:
    return [blocks] if isinstance(blocks, tl.tensor) else list(blocks)


def _reduce(input: Any, axis: int, combine_fn: Callable[..., Any], keep_dims: bool = False) -> Any:
    """`tl.reduce`, which combines the two halves of the axis until one element is left, as a GPU does."""
    operands = _Operands(input, combine_fn)
    arrays = operands.arrays
    while arrays[0].shape[axis] > 1:
        arrays = operands.combined(*zip(*(np.split(array, 2, axis) for array in arrays)))
    return operands.result(arrays if keep_dims else [array.squeeze(axis) for array in arrays])


def _associative_scan(input: Any, axis: int, combine_fn: Callable[..., Any], reverse: bool = False) -> Any:
    """`tl.associative_scan`, which combines elements that lie 1, 2, 4, ... apart, as the lanes of a warp do."""
    operands = _Operands(input, combine_fn)
    direction = -1 if reverse else 1
    arrays = [array.swapaxes(axis, -1)[..., ::direction] for array in operands.arrays]
    for distance in (1 << step for step in range(arrays[0].shape[-1].bit_length() - 1)):
        # A block's sizes must be powers of two, so the first elements are combined too, and then put back.
        combined = operands.combined([np.roll(array, distance, -1) for array in arrays], arrays)
        arrays = [np.concatenate([old[..., :distance], new[..., distance:]], -1) for old, new in zip(arrays, combined)]
    return operands.result([array[..., ::direction].swapaxes(axis, -1) for array in arrays])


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


def _with_bound_builtins(module: ModuleType) -> dict[str, Any]:
    names = {name: _bound(item) if tl.core.is_builtin(item) else item for name, item in vars(module).items()}
    return names | {"reduce": _reduce, "associative_scan": _associative_scan}


def _standard_library() -> dict[str, Any]:
    """The functions of `tl` that are written in Triton, such as `tl.cumsum`, as Python over the built-ins above."""
    scope = vars(tl.standard) | {"core": SimpleNamespace(**_with_bound_builtins(tl.core))}
    sources = {name: item.fn for name, item in scope.items() if isinstance(getattr(item, "fn", None), FunctionType)}
    scope |= {name: FunctionType(fn.__code__, scope, name, fn.__defaults__) for name, fn in sources.items()}
    return {name: scope[name] for name in sources.keys() & vars(tl)}


# What a kernel's text runs in.
GLOBALS = {
    "triton": SimpleNamespace(jit=lambda function: function),
    "tl": SimpleNamespace(**_with_bound_builtins(tl) | _standard_library()),
    "libdevice": _Libdevice(),
}
