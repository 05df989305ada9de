"""Maps each value of a lowered program to the tensor of the decomposed graph that it holds, if there is one."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ...compat.tensor_state import hint_of
from ...ir.index import hint
from ...ir.layout import Layout
from ...ir.program import Output, defined_by, flatten
from ...ir.values import Value, View
from ..record import Compilation
from ..sandbox.observation import RESULT


class NodeResult(NamedTuple):
    name: str  # The tensor's key in an observation of a function that returns each node's value by name.
    layout: Layout  # Where the tensor's elements lie in the value.


def input_name(position: int) -> str:
    return f"input {position}"


def value_to_node(compilation: Compilation) -> dict[Value, NodeResult]:
    graph, program = compilation.decomposed.graph, compilation.plan.program
    nodes = {node.name: node for node in graph.nodes}
    # A value is named after its node, and a node's results are defined after its temporaries.
    latest: dict[str, tuple[Value, Any]] = {}
    for value in (item for step in compilation.lowered.nodes for item in defined_by(step) if isinstance(item, Value)):
        name, _, part = value.name.partition(".")
        example = nodes[name].meta.get("val") if name in nodes else None
        if not isinstance(example, list | tuple):
            latest[_node_name(name)] = value, example
        elif part.isdecimal() and int(part) < len(example):
            latest[f"{_node_name(name)}[{part}]"] = value, example[int(part)]
    found = {value: NodeResult(name, value.layout) for name, (value, like) in latest.items() if _is_like(value, like)}

    for node, output in zip(flatten(graph.output_node().args), program.outputs):
        if isinstance(node, Node) and isinstance(output, Output) and _is_all_of_its_value(output.view):
            found[output.view.value] = NodeResult(_node_name(node.name), output.view.layout)
    for position, item in enumerate(program.inputs):
        if isinstance(item, View) and item.value in program.obligations and _is_all_of_its_value(item):
            found[program.obligations[item.value]] = NodeResult(input_name(position), item.layout)
    return found


def _node_name(name: str) -> str:
    return f"{RESULT}[{name!r}]"


def _is_like(value: Value, example: Any) -> bool:
    if not isinstance(example, Tensor) or (example.dtype, example.ndim) != (value.dtype, len(value.layout.sizes)):
        return False
    dims = zip(value.layout.sizes, value.layout.strides, example.shape, example.stride())
    return all(hint(a) == hint_of(b) and (a == 1 or hint(s) == hint_of(t)) for a, s, b, t in dims)


def _is_all_of_its_value(view: View) -> bool:
    return view.is_whole and not (view.conjugated or view.negated)
