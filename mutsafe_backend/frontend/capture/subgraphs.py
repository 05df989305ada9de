"""Checks the bodies of `cond`, `while_loop` and nested regions, which torch functionalizes out of the observer's sight.

No write can be repaired there. A body is refused if it writes a storage that it also reaches by a kind of view
that would have needed repair.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ...compat.calls import call_name, traced_storages
from ...footprint import Footprint
from ...quirks import Remedy, find
from ..refusals import Unrepresentable
from ..source import source_line
from .dynamo_calls import is_custom_call, written_operands

# Calls that are made of `expand` or `as_strided`.
_COMPOSITES = (
    *("expand_as", "broadcast_to", "broadcast_tensors", "broadcast_arrays", "broadcast_in_dim", "meshgrid"),
    "as_strided_scatter",
)
_CARRIES = {"scan": 1, "while_loop": 2, "while_loop_stack_output": 2}  # Their places among the arguments.


def check_body(body: GraphModule) -> None:
    for module in body.modules():
        if isinstance(module, GraphModule):
            _check_nodes(list(module.graph.nodes))


def with_dense_carries(operator: str, args: Sequence[Any]) -> Sequence[Any]:
    """A loop's arguments, with a copy for each first carry whose elements overlap, as the gradient of a sum does.

    The body is compiled for the first carry's layout, which must be able to hold the later ones.
    """
    if (place := _CARRIES.get(operator)) is None:
        return args
    overlaps = (isinstance(each, Tensor) and Footprint.of(each).may_overlap_itself() for each in args[place])
    carries = type(args[place])(each.clone() if is_copied else each for each, is_copied in zip(args[place], overlaps))
    return (*args[:place], carries, *args[place + 1 :])


def _check_nodes(nodes: list[Node]) -> None:
    doubtful = {key for node in nodes if _needs_repair(call_name(node)) for key in traced_storages(node)}
    for node in nodes:
        for target in written_operands(node):
            if not doubtful.isdisjoint(traced_storages(target)):
                reason = "the body of a higher-order operator writes memory that it also restrides"
                raise Unrepresentable(reason, source_line(node))
        if is_custom_call(node) and written_operands(node):
            keys = [key for operand in _operands(node) for key in traced_storages(operand)]
            if len(set(keys)) < len(keys):
                reason = "the body of a higher-order operator hands one storage twice to an operator that writes"
                raise Unrepresentable(reason, source_line(node))


def _operands(node: Node) -> list[Node]:
    operands: list[Node] = []
    map_arg((node.args, node.kwargs), operands.append)
    return operands


def _needs_repair(name: str) -> bool:
    return bool(name in _COMPOSITES or find(Remedy.SCATTER_BY_ADDRESS, name) or find(Remedy.SAFE_VIEW, name))
