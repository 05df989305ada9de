"""The names by which a plan refers to functions and exceptions, and which mean the same in any process.

An operator goes by its place in `torch.ops`, as in "aten.mm.default". Anything else has its qualified name.
"""

import builtins
import math
import operator
from typing import Any

import torch

from ..compat.operators import HigherOrderOperator, Operator
from . import intrinsics

_MODULES = {module.__name__: vars(module) for module in (operator, math, builtins, torch, intrinsics)}


def name_of(item: Any) -> str | None:
    """The name that resolves to this very object, if it has one."""
    if isinstance(item, Operator | HigherOrderOperator):
        name = str(item) if isinstance(item, Operator) else f"higher_order.{item.name()}"
        return name if _operator(name) is item else None
    own = getattr(item, "__name__", "") if callable(item) else ""
    return next((f"{module}.{own}" for module, members in _MODULES.items() if own and members.get(own) is item), None)


def resolve(name: str) -> Any:
    module, _, own = name.rpartition(".")
    found = _MODULES[module].get(own) if module in _MODULES else _operator(name)
    if found is None:
        raise LookupError(f"a plan names {name}, which is not defined in this process")
    return found


def _operator(name: str) -> Any:
    owner: Any = torch.ops
    for part in name.split("."):
        owner = getattr(owner, part, None)
    return owner
