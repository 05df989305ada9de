"""A backward pass that leaves out the results to which no gradient is sent.

Eager never differentiates those. AOTAutograd sends them zeros, which costs time, gives zeros where eager gives
None, and gives NaN where a derivative is infinite. So a hook notes which gradients are absent, and backward is
either pruned for that pattern, or masked so that it serves every pattern.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ...compat import aot
from ...compat.dynamo import never_traced
from ...compat.fakes import fake_mode_of
from ...compat.min_cut import is_tangent
from ...quirks.meta_fixups import bernoulli_like
from ..aot_graph import BoxedFunction
from ..new_nodes import add_call, after_inputs

aten = torch.ops.aten

# Some of backward's gradient inputs, by position.
Tangents = frozenset[int]

_ABSENT = "mutsafe: absent gradients"
_FACTORIES = frozenset(
    {
        *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
        *(aten.rand_like, aten.randn_like, aten.randint_like, bernoulli_like),
        *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
    }
)


def noting_absent_gradients(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    def call(*arguments: Any) -> Sequence[Any]:
        results = function(*arguments)
        if node := aot.backward_node(results, arguments):
            node.register_prehook(_note_absent)
        return results

    return call


@never_traced
def _note_absent(gradients: Sequence[Tensor | None]) -> None:
    # Compiled autograd takes over the whole graph. `is_compiling()` would be true while any thread compiles.
    if not torch.compiler.is_dynamo_compiling():
        aot.notes_of_running_node()[_ABSENT] = [gradient is None for gradient in gradients]


def absent_tangents(slots: dict[int, int]) -> Tangents:
    """The tangents that the running backward pass lacks. `slots` says which of the node's gradients each one is."""
    is_absent = aot.notes_of_running_node().get(_ABSENT)
    return frozenset(position for position, slot in slots.items() if is_absent and is_absent[slot])


def pruned(backward: GraphModule, absent: Tangents) -> GraphModule:
    """A backward graph without what follows from absent tangents alone. Beside a present value, that counts as zero."""
    module = aot.editable_copy(backward)
    graph = module.graph
    sources = _sources(graph)
    missing = {node for node, tangents in sources.items() if tangents <= absent}
    for node in sources:
        if node not in missing:
            with graph.inserting_before(node):
                for operand in _among(missing, node):
                    node.replace_input_with(operand, add_call(graph, aten.zeros_like.default, operand))
    output = graph.output_node()
    output.args = map_arg(output.args, lambda each: None if each in missing else each)
    graph.eliminate_dead_code()
    module.recompile()
    return module


class MaskedBackward:
    """A backward graph that gives the results of `pruned` for any pattern, but does the work for all gradients.

    Where values from different tangents meet, each is replaced by zero if all of its own tangents are absent. The
    graph reads that from a vector of flags for each device, which it takes after its other inputs.
    """

    def __init__(self, backward: GraphModule) -> None:
        self.module = aot.editable_copy(backward)
        graph = self.module.graph
        sources = _sources(graph)
        joins = [(node, each) for node in sources for each in _among(sources, node) if sources[each] < sources[node]]
        self._flagged = list(dict.fromkeys(sources[operand] for _, operand in joins))
        self._devices = list(dict.fromkeys(operand.meta["val"].device for _, operand in joins))
        outputs: Any = graph.output_node().args[0]
        self._output_sources = [sources.get(output) for output in outputs]
        flags = {device: self._add_flags(device) for device in self._devices}
        for node, operand in joins:
            with graph.inserting_before(node):
                place = self._flagged.index(sources[operand])
                is_absent = add_call(graph, aten.select.int, flags[operand.meta["val"].device], 0, place)
                zeros = add_call(graph, aten.zeros_like.default, operand)
                node.replace_input_with(operand, add_call(graph, aten.where.self, is_absent, zeros, operand))
        self.module.recompile()

    def call(self, compiled: BoxedFunction, inputs: list[Any], absent: Tangents) -> Sequence[Any]:
        """Run the function that was compiled from this graph on backward's own inputs."""
        flags = [tangents <= absent for tangents in self._flagged]
        inputs += [torch.tensor(flags, device=device) for device in self._devices]
        gradients = zip(compiled(inputs), self._output_sources, strict=True)
        return [None if tangents and tangents <= absent else gradient for gradient, tangents in gradients]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "module": None}  # `call` does not need it.

    def _add_flags(self, device: torch.device) -> Node:
        graph = self.module.graph
        with after_inputs(graph):
            flags = graph.placeholder(f"is_absent_{self._devices.index(device)}")
        with fake_mode_of(graph):
            flags.meta["val"] = torch.empty(len(self._flagged), dtype=torch.bool, device=device)
        return flags


def _sources(graph: Graph) -> dict[Node, Tangents]:
    """The tangents that each value follows from, for the values that follow from any."""
    sources = {node: frozenset({n}) for n, node in enumerate(graph.find_nodes(op="placeholder")) if is_tangent(node)}
    for node in graph.nodes:
        if node.op != "output" and _passes_gradients_on(node) and (operands := _among(sources, node)):
            sources[node] = frozenset().union(*(sources[operand] for operand in operands))
    return sources


def _among(nodes: Collection[Node], user: Node) -> list[Node]:
    return [operand for operand in user.all_input_nodes if operand in nodes]


def takes_only_a_shape(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _FACTORIES


def _passes_gradients_on(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor | tuple | list) and not takes_only_a_shape(node)
