"""Makes functional the operators for which functionalization has no sound rule, by running them on copies."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.higher_order import auto_functionalized_v2, can_auto_functionalize, is_tensorlist_like_type
from ...compat.operators import Operator
from ...compat.schemas import has_kernel, has_python_kernel, written_parameters
from ...quirks import Remedy, find

_LIBRARY = torch.library.Library("mutsafe", "FRAGMENT")


def has_own_rule(operator: Operator) -> bool:
    """Whether functionalization has a sound rule for the operator itself. Any other is treated as a custom one."""
    is_known = operator.namespace in ("aten", "prim", "prims") or has_kernel(operator, "Functionalize")
    return is_known and not find(Remedy.RUN_ON_COPIES, operator)


def runs_on_copies(operator: Operator) -> bool:
    """Whether an operator that writes, and has no rule of its own, can be made pure by handing it copies."""
    return bool(find(Remedy.RUN_ON_COPIES, operator)) or can_auto_functionalize(operator)


@functools.cache
def kernel_bumps_versions(operator: Operator) -> bool:
    """Whether the real kernel writes by calling in-place operators. The fake one does not, and so bumps nothing."""
    return bool(find(Remedy.BUMP_VERSIONS, operator)) or (not has_own_rule(operator) and has_python_kernel(operator))


def call_on_copies(
    operator: Operator,
    arguments: Mapping[str, Any],
    placed: Sequence[str],
    bases: Sequence[Tensor],
    base_of: Callable[[Tensor], int],
) -> tuple[Any, Sequence[Tensor]]:
    """Trace a custom operator as one pure call. Returns its results and the new values of `bases`.

    The tensors in the arguments named in `placed` become views of the copies of their bases.
    """
    keywords = {name: value for name, value in arguments.items() if name not in placed}

    def place(prefix: str, tensor: Tensor | None) -> None:
        index = keywords[f"{prefix}_base_index"] = None if tensor is None else base_of(tensor)
        if tensor is not None and index is not None and tensor is not bases[index]:
            keywords[f"{prefix}_size"], keywords[f"{prefix}_stride"] = tensor.shape, tensor.stride()
            keywords[f"{prefix}_storage_offset"] = tensor.storage_offset()

    for parameter in operator._schema.arguments:
        name, value = parameter.name, arguments[parameter.name]
        if name in placed and is_tensorlist_like_type(parameter.type):
            keywords[f"_{name}_length"] = None if value is None else len(value)
            for n, tensor in enumerate(value or ()):
                place(f"_{name}_{n}", tensor)
        elif name in placed:
            place(f"_{name}", value)
    callee = _declaring_writes(operator, tuple(name for name in placed if name not in written_parameters(operator)))
    outputs: Any = auto_functionalized_v2(callee, **keywords, _all_bases=list(bases))
    results = outputs[: -len(bases)]
    return results[0] if len(results) == 1 else tuple(results), outputs[-len(bases) :]


@functools.cache
def _declaring_writes(operator: Operator, names: tuple[str, ...]) -> Operator:
    """A twin of the operator whose schema calls `names` written too, since only such arguments can share a copy."""
    if not names and can_auto_functionalize(operator):
        return operator
    signature = "(" + str(operator._schema).partition("(")[2]
    for n, name in enumerate(names):
        signature = re.sub(rf"Tensor([?\[\]]* {name})\b", rf"Tensor(shared{n}!)\1", signature, count=1)
    twin = "_".join((*re.findall(r"\w+", str(operator)), "sharing", *names))
    while hasattr(torch.ops.mutsafe, twin):  # An operator of the same name has been defined anew.
        twin += "_again"
    _LIBRARY.define(twin + signature, tags=[tag for tag in operator.tags if tag.name != "inplace"])
    _LIBRARY.impl(twin, operator, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mutsafe::{twin}", operator, lib=_LIBRARY)
    return getattr(torch.ops.mutsafe, twin).default
