"""Stage 5: checks that a graph writes nothing but the updates of its inputs, and has lost none of those."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...compat.higher_order import (
    OPERATOR_WRAPPERS,
    triton_kernel_mutation,
)
from ...compat.operators import Operator
from ...compat.schemas import INPUT_UPDATES, by_name, with_effects, written_parameters
from ...errors import MutationError
from ...quirks import Remedy, find
from ..source import source_line


def is_update_of(placeholder: Node, node: Node) -> bool:
    return node.target in INPUT_UPDATES and node.args[0] is placeholder


def updated_inputs(module: GraphModule) -> frozenset[int]:
    """The positions of the inputs that the graph updates."""
    return frozenset(
        position
        for position, placeholder in enumerate(module.graph.find_nodes(op="placeholder"))
        if any(is_update_of(placeholder, user) for user in placeholder.users)
    )


def check_mutations(module: GraphModule, *, stage: str, updates: frozenset[int] = frozenset()) -> None:
    """Raise MutationError on any write but an input update, or if an input in `updates` is no longer updated."""
    _check_writes(module, stage, may_update_inputs=True)
    if lost := updates - updated_inputs(module):
        position = min(lost)
        placeholder = module.graph.find_nodes(op="placeholder")[position]
        reader = next(iter(placeholder.users), placeholder)
        raise MutationError(
            f"the {stage} has lost the {torch.ops.aten.copy_.default} that updates input {position} "
            f"({placeholder.name}), which is used at {source_line(reader)}"
        )


def _check_writes(module: GraphModule, stage: str, *, may_update_inputs: bool) -> None:
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        written = _written_arguments(node.target, node.args, node.kwargs)
        if written and not (may_update_inputs and _is_input_update(node)):
            names = ", ".join(repr(name) for name in written)
            raise MutationError(
                f"{node.target} writes its argument {names} in the {stage}, which must be pure "
                f"but for updates of its inputs; it comes from {source_line(node)}"
            )
        for name, subgraph in _subgraphs(module, node):
            # These wrappers run their operator on copies, so what its subgraphs update is private.
            wrapped = node.target in OPERATOR_WRAPPERS
            _check_writes(subgraph, f"subgraph {name} of the {stage}", may_update_inputs=wrapped)


def _written_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    if target is triton_kernel_mutation:
        return ["kwargs"]
    if target is with_effects:
        return _written_arguments(args[1], args[2:], kwargs)
    quirk = find(Remedy.UNDECLARED_WRITES, target)
    if not (isinstance(target, Operator) and (quirk or written_parameters(target))):
        return []
    named = by_name(target, args, kwargs)
    return [name for name in (quirk.fix(named) if quirk else written_parameters(target)) if named[name] is not None]


def _is_input_update(node: Node) -> bool:
    return any(each.op == "placeholder" and is_update_of(each, node) for each in node.all_input_nodes)


def _subgraphs(module: GraphModule, node: Node) -> Iterator[tuple[str, GraphModule]]:
    for argument in node.all_input_nodes:
        if argument.op == "get_attr":
            attribute = attrgetter(str(argument.target))(module)
            if isinstance(attribute, GraphModule):
                yield str(argument.target), attribute
