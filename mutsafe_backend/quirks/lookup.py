"""How the stages consult the table of quirks."""

import functools
from typing import Any

import torch
from torch.fx import Node

from ..compat.operators import Operator
from ..compat.schemas import returns_argument
from .quirk import Quirk, Remedy
from .table import QUIRKS


def entries(remedy: Remedy) -> list[Quirk]:
    """The quirks of the installed torch that have this remedy."""
    return [quirk for quirk in QUIRKS if quirk.remedy is remedy and quirk.is_in_this_torch]


@functools.lru_cache(maxsize=4096)
def find(remedy: Remedy, target: Any, device: torch.device | None = None) -> Quirk | None:
    """The quirk for which `target` needs this remedy on `device`, or on any device if none is given."""
    on_device = (quirk for quirk in entries(remedy) if device is None or quirk.device in (None, device.type))
    return next((quirk for quirk in on_device if quirk.covers(target)), None)


def eager_refuses_types(node: Node) -> bool:
    """Whether the call must be left to ATen, so that it raises as it does in eager."""
    quirk = find(Remedy.LEAVE_TO_ATEN, node.target)
    return quirk is not None and quirk.fix(node)


def returns_new_tensors(target: Any) -> bool:
    """Whether no result of the operator aliases an argument."""
    return isinstance(target, Operator) and not (returns_argument(target) or find(Remedy.UNDECLARED_ALIAS, target))
