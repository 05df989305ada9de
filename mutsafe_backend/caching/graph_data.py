"""FX graphs as plain data, without their fake tensors. Saved artifacts name `Reference` and `rebuilt`, so both stay."""

import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from ..compat.caches import declare_inputs, is_static
from ..compat.dynamo import is_python_float
from ..compat.pure_trace import LazyGraphModule
from ..frontend.source import innermost_frame

_KEPT_NOTES = ("unbacked_bindings", "recompute", "ac_graph_id", "custom", "_checkpoint_context_fn")


@dataclass(frozen=True)
class Reference:
    """Stands for a node, by its place in the graph."""

    number: int


def with_references(graph: Graph) -> Iterator[tuple[Node, Any]]:
    """Each node, with its `(args, kwargs)` in which other nodes are references."""
    references = {node: Reference(number) for number, node in enumerate(graph.nodes)}
    return ((node, map_arg((node.args, node.kwargs), references.__getitem__)) for node in references)  # type: ignore[arg-type]


def graph_data(module: GraphModule) -> tuple[Any, ...]:
    """The arguments from which `rebuilt` makes a graph that runs and traces like this one."""
    graph = module.graph
    nodes = [
        (node.op, node.name, node.target, arguments, _kept(node.meta), sys.intern(innermost_frame(node)))
        for node, arguments in with_references(graph)
    ]
    held = (str(node.target) for node in graph.nodes if node.op in ("get_attr", "call_module"))
    inputs = [(is_static(node), is_python_float(node)) for node in graph.find_nodes(op="placeholder")]
    return nodes, {name: operator.attrgetter(name)(module) for name in held}, _kept(module.meta), inputs


def rebuilt(
    nodes: Sequence[Any], attributes: dict[str, Any], notes: Mapping[str, Any], inputs: Sequence[tuple[bool, bool]]
) -> GraphModule:
    graph = Graph()
    made: list[Node] = []
    for op, name, target, arguments, node_notes, frame in nodes:
        args, kwargs = map_aggregate(arguments, lambda each: made[each.number] if type(each) is Reference else each)
        made.append(graph.create_node(op, target, args, kwargs, name))
        made[-1].meta.update(node_notes, stack_trace=frame)
    module = LazyGraphModule(attributes, graph)
    module.meta.update(notes)
    declare_inputs(module, inputs)
    return module


def _kept(meta: Mapping[str, Any]) -> dict[str, Any]:
    return {key: meta[key] for key in _KEPT_NOTES if key in meta}
