"""Stage 5: a graph writes nothing but the updates of its inputs, and has lost none of those."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...compat.schemas import FUNCTIONALIZING_WRAPPERS, INPUT_UPDATES, written_arguments
from ...errors import MutationError
from ..source import source_line


def updated_inputs(module: GraphModule) -> frozenset[int]:
    """The positions of the inputs that the graph updates."""
    return frozenset(
        position
        for position, placeholder in enumerate(module.graph.find_nodes(op="placeholder"))
        if any(user.target in INPUT_UPDATES and user.args[0] is placeholder for user in placeholder.users)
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
        written = written_arguments(node.target, node.args, node.kwargs)
        if written and not (may_update_inputs and _is_input_update(node)):
            names = ", ".join(repr(name) for name in written)
            raise MutationError(
                f"{node.target} writes its argument {names} in the {stage}, which must be pure "
                f"but for updates of its inputs; it comes from {source_line(node)}"
            )
        for name, subgraph in _subgraphs(module, node):
            # These wrappers run their operator on copies, so what its subgraphs update is private.
            wrapped = node.target in FUNCTIONALIZING_WRAPPERS
            _check_writes(subgraph, f"subgraph {name} of the {stage}", may_update_inputs=wrapped)


def _is_input_update(node: Node) -> bool:
    destination = node.args[0] if node.target in INPUT_UPDATES else None
    return isinstance(destination, Node) and destination.op == "placeholder"


def _subgraphs(module: GraphModule, node: Node) -> Iterator[tuple[str, GraphModule]]:
    for argument in node.all_input_nodes:
        if argument.op == "get_attr":
            attribute: Any = module
            for name in str(argument.target).split("."):
                attribute = getattr(attribute, name)
            if isinstance(attribute, GraphModule):
                yield str(argument.target), attribute
