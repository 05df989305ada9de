"""What an operator's schema says it writes and aliases, and the places where schemas fall short."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._higher_order_ops.effects import with_effects
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation

from .operators import Operator

aten = torch.ops.aten

# The operators with which AOTAutograd updates an input, always their first argument.
INPUT_UPDATES = frozenset(
    {aten.copy_.default, aten.set_.source_Tensor, torch.ops.inductor.resize_storage_bytes_.default}
)

FUNCTIONALIZING_WRAPPERS = frozenset({auto_functionalized, auto_functionalized_v2})

# These update their running statistics in training, although their schemas deny it.
_BATCH_NORMS = frozenset(
    {aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default}
)

# These return an alias, although their schemas deny it, and have no safe form.
_UNDECLARED_ALIASES = frozenset({aten.set, aten.lift})


def written_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that a call writes."""
    if target is triton_kernel_wrapper_mutation:
        return ["kwargs"]
    if target is with_effects:
        return written_arguments(args[1], args[2:], kwargs)
    if not isinstance(target, Operator) or not (target._schema.is_mutable or target in _BATCH_NORMS):
        return []
    parameters = target._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args), **kwargs)
    if target in _BATCH_NORMS:
        names = ["running_mean", "running_var"] if given["training"] else []
    else:
        names = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    return [name for name in names if given.get(name) is not None]


def returns_new_tensors(target: Any) -> bool:
    if not isinstance(target, Operator) or target.overloadpacket in _UNDECLARED_ALIASES:
        return False
    return not any(result.alias_info for result in target._schema.returns)
