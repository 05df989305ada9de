"""What an operator's schema and the dispatcher say about it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops.effects import with_effects

from .operators import Operator, bind_arguments

__all__ = ["with_effects"]

aten = torch.ops.aten

# The operators with which AOTAutograd updates an input, always their first argument.
INPUT_UPDATES = frozenset(
    {aten.copy_.default, aten.set_.source_Tensor, torch.ops.inductor.resize_storage_bytes_.default}
)
SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)
# The last argument of each is an offset in the storage of its first.
STORAGE_READERS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


def is_token(node: torch.fx.Node) -> bool:
    """Whether the node is an effect token, which only orders effects. AOTAutograd passes None for it."""
    return any(user.target is with_effects and user.args[0] is node for user in node.users)


def is_builtin(operator: Operator) -> bool:
    return operator.namespace in ("aten", "prims")


@functools.cache
def is_view(operator: Operator) -> bool:
    return any(result.alias_info and not result.alias_info.is_write for result in operator._schema.returns)


@functools.cache
def written_parameters(operator: Operator) -> tuple[str, ...]:
    return tuple(each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)


def writes_a_list(operator: Operator, *, as_out: bool) -> bool:
    """Whether the operator writes a list of tensors that it takes as `out`, or one that it takes by position."""
    written = (each for each in operator._schema.arguments if each.name in written_parameters(operator))
    return any(isinstance(each.type, torch.ListType) and each.kwarg_only == as_out for each in written)


def by_name(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call, defaults included."""
    positional, keywords = bind_arguments(operator, args, kwargs)
    return {parameter.name: value for parameter, value in zip(operator._schema.arguments, positional)} | keywords


@functools.cache
def is_seeded(target: Any) -> bool:
    return isinstance(target, Operator) and torch.Tag.nondeterministic_seeded in target.tags


def draws_random_numbers(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call uses the generator. Attention is tagged as random even without dropout, so that is checked."""
    return is_seeded(target) and bool(by_name(target, args, kwargs).get("dropout_p") != 0)


def is_pointwise(operator: Operator) -> bool:
    """Whether each element of the result follows from the operands' elements at its place, and from nothing else."""
    return torch.Tag.pointwise in operator.tags and not is_seeded(operator)


def returns_argument(operator: Operator) -> bool:
    return any(result.alias_info for result in operator._schema.returns)


def is_foreach(operator: Operator) -> bool:
    return operator.name().startswith("aten::_foreach_")


def has_kernel(operator: Operator, key: str) -> bool:
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def has_python_kernel(operator: Operator) -> bool:
    """Whether a real kernel, and not only a fake one, was registered through `torch.library`."""
    prefix = operator.name().replace("::", "/") + "/"
    return any(kernel.startswith(prefix) and not kernel.endswith("/Meta") for kernel in torch.library._impls)
