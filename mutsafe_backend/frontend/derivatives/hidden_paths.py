"""Keeps a compiled function from losing part of a gradient that it takes by one of a graph's results.

A compiled graph is one node to autograd, which does not see one of its results being computed from another.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...compat.aot import GradientSource
from ...compat.calls import example_of
from ...compat.grad_calls import GradCall, frame_notes
from ...compat.pure_trace import tree_leaves
from ...errors import UnsupportedError
from ..refusals import Unrepresentable
from ..source import source_line
from .histories import edges_behind


def note_targets(call: GradCall, targets: Sequence[Node]) -> None:
    """Remember the intermediates that a call differentiates by, in case the graph ends before that call."""
    frame_notes().append((_count_grad_calls(call.nodes), {node.name for node in targets}))


def refusal_if_target_is_hidden(graph: GraphModule) -> Unrepresentable | None:
    """Refuse a graph that ends before a gradient of one of its results is taken by another."""
    traced = _count_grad_calls(graph.graph.nodes)
    names = {name for earlier_calls, targets in frame_notes() if earlier_calls >= traced for name in targets}
    results = graph.graph.output_node().all_input_nodes
    for target in results:
        if target.name in names and not _descendants(target).isdisjoint(results):
            return Unrepresentable("a gradient is taken by one of its intermediates", source_line(target))
    return None


def note_results(node_type: Any, graph: GraphModule, sources: Mapping[int, GradientSource]) -> None:
    """Tell a graph's autograd function which of the graph's nodes each of its results is."""
    outputs: Any = graph.graph.output_node().args[0]
    node_type.mutsafe_results = {slot: outputs[n] for slot, (kind, n) in sources.items() if kind == "result"}


def check_earlier_graphs(call: GradCall) -> None:
    """Raise if a call's gradient passes from one result to another of a compiled graph that has already run."""
    for target in (node for node in call.targets or () if node in call.inputs):
        tensor = call.inputs[target]
        results = getattr(getattr(tensor.grad_fn, "_forward_cls", None), "mutsafe_results", {})
        if (source := results.get(tensor.output_nr)) is None:
            continue
        computed = _descendants(source)
        if hidden := {(tensor.grad_fn, slot) for slot, result in results.items() if result in computed}:
            roots = {*(call.roots or ())}
            starts = [call.inputs[node] for node in call.inputs if roots & {node, *_descendants(node)}]
            if not hidden.isdisjoint(edges_behind(starts)):
                raise UnsupportedError(
                    "a gradient cannot be taken by an intermediate of an earlier compiled graph, which hides what it "
                    f"computed from it. Remove the graph break, or add one right after {source_line(source)}"
                )


def requires_grad(node: Node) -> bool:
    """Whether a node of Dynamo's graph has a result that autograd tracks."""
    return any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(example_of(node)))


def _count_grad_calls(nodes: Iterable[Node]) -> int:
    return sum(node.target is torch.autograd.grad for node in nodes)


def _descendants(source: Node) -> set[Node]:
    """The nodes of Dynamo's graph from which a gradient may flow to `source`."""
    found: set[Node] = set()
    pending = list(source.users)
    while pending:
        if (node := pending.pop()) not in found and requires_grad(node):
            found.add(node)
            pending += node.users
    return found
