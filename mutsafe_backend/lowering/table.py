"""The table of lowering rules.

A rule takes a `Builder` and then the operator's arguments, as its schema lists them and with defaults
filled in. Tensors arrive as views and symbolic integers as indices. It returns, for each result, an
expression over that result's own axes, an `Over`, a view, or None.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.fx import Node

from ..compat.fakes import is_strided, values_of
from ..compat.operators import Operator, OperatorPacket
from ..compat.schemas import SIZE_QUERIES, is_builtin
from ..ir.expr import COMPLEX_TYPES, KERNEL_TYPES
from ..ir.program import flatten
from ..quirks import eager_refuses_types

aten, prims = torch.ops.aten, torch.ops.prims

Rule = Callable[..., Any]
EmitterChoice = Callable[[torch.device], Literal["c", "triton"] | None]
_Rule = TypeVar("_Rule", bound=Rule)

RULES: dict[Any, Rule] = {}
COMPLEX_RULES: dict[Any, Rule] = {}  # For calls with a complex operand or result.
# The operators that kernels fuse. These two are lowered as writes through a view, and not by a rule.
FUSIBLE: set[Any] = {aten.slice_scatter.default, aten.select_scatter.default}


class Decline(Exception):
    """Raised by a rule that cannot take these arguments. The operator becomes a library call, for this reason."""


def require(condition: Any, otherwise: str = "its lowering rule does not cover these arguments") -> None:
    if not condition:
        raise Decline(otherwise)


def require_unpinned(options: Mapping[str, Any]) -> None:
    require(not options.get("pin_memory"), "its result is pinned")


def rule(*operators: Operator | OperatorPacket, fusible: bool = True) -> Callable[[_Rule], _Rule]:
    """Register a rule for these overloads, or for the default overloads of these packets.

    The partitioner may recompute a fusible operator in backward. Pass `fusible=False` if that would cost a library
    call or a pass over memory of its own.
    """

    def register(function: _Rule) -> _Rule:
        overloads = [entry if isinstance(entry, Operator) else entry.default for entry in operators]
        RULES.update(dict.fromkeys(overloads, function))
        if fusible:
            FUSIBLE.update(overloads)
        return function

    return register


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree) if isinstance(leaf, torch.Tensor)]


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The traced results and operands of a node."""
    return tensors_in(values_of([node, *node.all_input_nodes]))


def is_view(node: Node) -> bool:
    return isinstance(node.target, Operator) and node.target.is_view and is_builtin(node.target)


def fits_kernel(tensor: torch.Tensor) -> bool:
    has_type = tensor.dtype in KERNEL_TYPES or tensor.dtype in COMPLEX_TYPES
    return is_strided(tensor) and has_type and not tensor.is_neg() and not tensor.is_nested


def kernel_device(node: Node) -> torch.device | None:
    """The device of a kernel that could compute this node. A CPU scalar goes with any device, as in eager."""
    operands, results = tensors_in(values_of(node.all_input_nodes)), tensors_in(values_of(node))
    if not results or not all(map(fits_kernel, operands + results)) or eager_refuses_types(node):
        return None
    device = results[0].device
    is_local = all(t.device == device or (t.ndim == 0 and t.device.type == "cpu") for t in operands)
    return device if is_local and all(result.device == device for result in results) else None


def fuses(node: Node, emitter_for: EmitterChoice) -> bool:
    """Whether a node is expected to cost no library call."""
    if node.target is operator.getitem or is_view(node) or not tensors_of(node):
        return True
    if node.target in SIZE_QUERIES:
        return True
    return rule_for(node, emitter_for) is not None


def rule_for(node: Node, emitter_for: EmitterChoice) -> Rule | None:
    """The rule that may compute a node, if a kernel can access its tensors."""
    if node.target not in RULES and node.target not in COMPLEX_RULES:
        return None
    is_complex = any(tensor.is_complex() for tensor in tensors_of(node))
    found = (COMPLEX_RULES if is_complex else RULES).get(node.target)
    return found if found and (device := kernel_device(node)) and emitter_for(device) else None
