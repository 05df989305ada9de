"""Runs a real CPU kernel on tiny copies of a call's operands, to learn what its fake kernel may get wrong."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.operators import Operator, real_tensors
from ..compat.schemas import by_name
from ..compat.tensor_state import hint_of

_SPARE_GENERATOR = torch.Generator()
_POSITIONS = ("index", "indices", "target")


class ProbeTensor(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class CannotProbe(Exception):
    """Raised when an operand cannot be shrunk without changing the kernel's answer."""


def require_strides(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CannotProbe


def probe_tensor(tensor: Tensor) -> ProbeTensor:
    """Shrink a tensor to at most two elements a dimension, keeping its broadcasts, gaps and equal strides."""
    require_strides(tensor)
    sizes, strides = ([_hint(number) for number in numbers] for numbers in (tensor.shape, tensor.stride()))
    small, previous, end, small_end = {0: 0}, 0, 1, 1
    for stride, size in sorted(zip(strides, sizes)):
        small.setdefault(stride, small_end + (stride != end))
        if stride and size > 1:
            if stride == previous:  # Eager breaks this tie by the sizes, which a probe tensor loses.
                raise CannotProbe
            previous = stride
            end, small_end = stride * size, small[stride] * 2
        elif stride > end:
            end, small_end = -1, small[stride]
    return ProbeTensor(tuple(min(size, 2) for size in sizes), tuple(small[stride] for stride in strides), tensor.dtype)


def real_results(
    operator: Operator,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    shrink: Callable[[Tensor], ProbeTensor] = probe_tensor,
) -> tuple[ProbeTensor, ...] | None:
    """The layouts and dtypes of the real kernel's results on shrunken operands, or None if it raises."""
    arguments = by_name(operator, args, kwargs)
    first = next((shrink(each) for each in arguments.values() if isinstance(each, Tensor)), None)
    sizes = first.sizes if first else ()
    return _run(operator, **{name: _shrunk(name, value, sizes, shrink) for name, value in arguments.items()})


def _shrunk(name: str, argument: Any, sizes: Sequence[int], shrink: Callable[[Tensor], ProbeTensor]) -> Any:
    """One argument, adapted to probe tensors. `sizes` are those of the first operand's."""
    if isinstance(argument, Tensor):
        return shrink(argument)
    if isinstance(argument, list | tuple):
        return tuple(_shrunk(name, each, sizes, shrink) for each in argument)
    match name:
        case "padding":
            return 0
        case "kernel_size" | "stride" | "dilation" | "group":
            return 1
        case "normalized_shape" | "size" | "output_size":
            return min(_hint(argument), 2)
        case "groups":
            return min(_hint(argument), sizes[1])
        case "N" | "C" | "HxW":
            return {"N": sizes[0], "C": sizes[1], "HxW": math.prod(sizes[2:])}[name]
        case "generator":
            return _SPARE_GENERATOR
    return 1 if isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool) else argument


def _hint(number: Any) -> int:
    if (hint := hint_of(number)) is None:
        raise CannotProbe
    return hint


@functools.lru_cache(maxsize=1024, typed=True)
def _run(operator: Operator, /, **arguments: Any) -> tuple[ProbeTensor, ...] | None:
    def real(name: str, argument: Any) -> Any:
        if not isinstance(argument, ProbeTensor):
            return [real(name, each) for each in argument] if isinstance(argument, tuple) else argument
        memory = torch.full([1 + sum(argument.strides)], name not in _POSITIONS, dtype=argument.dtype, device="cpu")
        return memory.as_strided(argument.sizes, argument.strides)

    with real_tensors():
        try:
            results = operator(**{name: real(name, value) for name, value in arguments.items()})
        except (RuntimeError, ValueError, TypeError, IndexError):
            return None
        parts = results if isinstance(results, tuple | list) else (results,)
        return tuple(probe_tensor(part) for part in parts if isinstance(part, Tensor))


@functools.cache
def int4_block() -> int:
    """The columns in a block of ATen's packed int4 weights, which vary with the processor. 0 for an unknown format.

    A block has a row of bytes for each term. Their low halves hold its first columns, and their high halves its last.
    """
    with real_tensors():
        levels = torch.randint(16, (128, 32), dtype=torch.int32, device="cpu", generator=torch.Generator())
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 1).flatten()
        for block in (64, 32):
            low, high = levels.view(-1, 2, block // 2, 32).mT.unbind(1)
            if torch.equal((low + 16 * high).flatten(), packed.int()):
                return block
    return 0
