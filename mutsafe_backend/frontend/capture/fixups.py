"""Applies the table of quirks to the operators that AOTAutograd traces."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.operators import Operator
from ...compat.python_dispatch import Kernels
from ...compat.schemas import by_name, is_seeded, returns_argument
from ...quirks import Remedy, entries, find
from ..refusals import Unrepresentable

aten = torch.ops.aten


@functools.cache
def own_python_kernels() -> dict[Operator, Kernels]:
    return {operator: quirk.fix(operator) for quirk in entries(Remedy.PYTHON_KERNELS) for operator in quirk.listed}


def check_traceable(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise Unrepresentable if torch cannot trace this call faithfully."""
    quirk = find(Remedy.REFUSE_OPERATOR, operator, _device(args))
    if quirk and (reason := quirk.fix(operator, by_name(operator, args, kwargs))):
        raise Unrepresentable(reason)


def call_with_meta_fixups(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Trace a call, so that its results have eager's shapes and types."""
    quirk = find(Remedy.META_FIXUP, operator, _device(args))
    result = quirk.fix(operator, by_name(operator, args, kwargs)) if quirk else NotImplemented
    return _with_eager_type(operator, args, kwargs) if result is NotImplemented else result


def with_eager_strides(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any) -> Any:
    """The traced results of a call, copied into eager's layout where theirs differs."""
    device = _device(results if isinstance(results, tuple) else [results])
    quirk = device and not returns_argument(operator) and find(Remedy.EAGER_STRIDES, operator, device)
    return quirk.fix(operator, args, kwargs, results) if quirk else results


def _with_eager_type(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Trace a call. If mixed floats give it another type than in eager, promote them first and convert the result."""
    result = operator(*args, **kwargs)
    types = {each.dtype for each in (*args, *kwargs.values()) if _is_float(each)}
    if len(types) < 2 or not _is_float(result) or not (quirk := find(Remedy.EAGER_DTYPE, operator)):
        return result
    wanted = quirk.fix(operator, args, kwargs)
    if wanted in (None, result.dtype):
        return result
    if is_seeded(operator):  # It would draw other numbers in another type.
        raise Unrepresentable(f"torch traces {operator} as returning {result.dtype}, but it returns {wanted}")
    widest = functools.reduce(torch.promote_types, types)
    named = by_name(operator, args, kwargs)
    promoted = {name: aten._to_copy(each, dtype=widest) for name, each in named.items() if _is_float(each)}
    return aten._to_copy(operator(**named | promoted), dtype=wanted)


def _is_float(item: Any) -> bool:
    return isinstance(item, Tensor) and item.is_floating_point()


def _device(values: Sequence[Any]) -> torch.device | None:
    return next((each.device for each in values if isinstance(each, Tensor)), None)
