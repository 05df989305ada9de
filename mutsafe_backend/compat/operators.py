"""The classes of torch's operators, and how to call them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._inductor.inductor_prims import fma  # Dynamo rewrites `addcmul_` and its kin to this, for any backend.
from torch._ops import HigherOrderOperator
from torch._ops import OpOverload as Operator
from torch._ops import OpOverloadPacket as OperatorPacket
from torch.utils._python_dispatch import _disable_current_modes

__all__ = [
    "HigherOrderOperator",
    "Operator",
    "OperatorPacket",
    "bind_arguments",
    "direct_callable",
    "fma",
    "overloads_of",
    "real_tensors",
    "schemas_of",
]


def bind_arguments(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword-only arguments of a call, with defaults filled in."""
    positional, keywords = list(args), {}
    for parameter in op._schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords


def overloads_of(op: object) -> list[Operator]:
    """The operators of a packet, or an operator itself. Anything else has none."""
    if isinstance(op, OperatorPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, Operator) else []


def schemas_of(op: Operator | OperatorPacket) -> list[str]:
    return [str(op._schema)] if isinstance(op, Operator) else list(map(str, op._schemas.values()))


def direct_callable(function: Any) -> Any:
    """An operator's C++ entry point, which skips a layer of Python. Any other function is returned as it is."""
    return function._op if type(function) is Operator else function


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Leave the fake mode that compilers are called in."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def onednn_convolves(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
