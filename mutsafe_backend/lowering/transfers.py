"""Copies between the host and a GPU that do not wait for their end."""

from typing import Any

import torch
from torch.fx import Node

from ..compat.fakes import values_of
from ..compat.operators import bind_arguments
from ..compat.tensor_state import storage_key
from .table import aten


def crosses_devices(node: Node) -> bool:
    if node.target not in (aten._to_copy.default, aten.copy.default):
        return False
    return bool(values_of(_source(node)).device != values_of(node).device)


def made_safe(node: Node, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A call's arguments, with a transfer made blocking unless no other step touches the host's side.

    The plan takes a call to be over when it returns.
    """
    if not crosses_devices(node) or _host_side_is_left_alone(node):
        return args, kwargs
    args, kwargs = bind_arguments(node.target, args, kwargs)  # type: ignore[arg-type]
    return (
        ((*args[:2], False), kwargs)
        if node.target is aten.copy.default
        else (tuple(args), kwargs | {"non_blocking": False})
    )


def _host_side_is_left_alone(node: Node) -> bool:
    source: torch.Tensor = values_of(_source(node))
    if source.is_cpu:
        inputs = node.graph.find_nodes(op="placeholder")
        unwritten = (each for each in inputs if all(user.target is not aten.copy_.default for user in each.users))
        return any(
            isinstance(value := values_of(each), torch.Tensor) and storage_key(value) == storage_key(source)
            for each in unwritten
        )
    return not values_of(node).is_cpu or all(user.op == "output" for user in node.users)


def _source(node: Node) -> Any:
    return node.args[1 if node.target is aten.copy.default else 0]
