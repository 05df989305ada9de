"""Cuts the forward pass off the trace of a gradient, and feeds the rest from the residuals: what forward has saved.

The trace starts from the forward's inputs, because only so does autograd record the program as eager does. But those
inputs are gone or overwritten by now, and the forward's random numbers may not be drawn again.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ...compat.aot import editable_copy
from ...compat.fakes import on_storage
from ...compat.min_cut import is_tangent
from ...compat.pure_trace import tree_leaves, tree_map
from ...compat.schemas import SIZE_QUERIES, is_seeded, with_effects
from ...compat.symbols import expression_of
from ...compat.tensor_state import lazy_bits, storage_key
from ...footprint import Footprint
from ..aot_graph import AOTGraph, BoxedFunction
from ..capture.layouts import same_form
from ..capture.unused_results import takes_only_a_shape
from ..new_nodes import add_call, add_empty, add_size, integer_inputs, replace_argument
from ..partition.recomputation import is_view
from ..partition.rematerialization import POOLS
from ..refusals import Unrepresentable
from ..source import source_line
from .numbering import ORIGIN, Numbering, Origin

aten = torch.ops.aten


@dataclass(frozen=True)
class Residuals:
    """What a gradient's graph may read of the graph that it differentiates.

    Its inputs are that graph's inputs, of which it may read only the numbers, then the residuals, then the gradients.
    """

    first: int  # The position of the first residual.
    private: Collection[int]  # The positions of those that nobody else can write.
    floats: Sequence[int]  # The positions of the tensors that hold a Python float.
    origins: Sequence[Origin]  # The earlier trace.
    backward: GraphModule  # It takes the residuals, and shows what can be recomputed from them.
    sizes: Mapping[Any, int]  # The earlier trace's symbols, if they are constants in this one.
    integers: Mapping[int, int]  # The inputs that are constants for that reason.


def rebase(module: GraphModule, origins: Sequence[Origin], tokens: int, residuals: Residuals) -> None:
    """Edit a traced gradient so that it starts from the residuals. Raises Unrepresentable if they do not suffice."""
    _Rebasing(module.graph, Numbering(residuals.sizes, residuals.origins, origins), tokens, residuals).run()
    module.recompile()


def on_used_inputs(aot_graph: AOTGraph, compile_aot_graph: Callable[[AOTGraph], BoxedFunction]) -> BoxedFunction:
    """Compile a gradient without the inputs that it ignores, since a history does not have its tensor's sizes."""
    module = editable_copy(aot_graph.module)
    placeholders = module.graph.find_nodes(op="placeholder")
    used = [n for n, node in enumerate(placeholders) if node.users or isinstance(node.meta.get("val"), torch.SymInt)]
    for n, node in enumerate(placeholders):
        if n not in used:
            module.graph.erase_node(node)
    function = compile_aot_graph(replace(aot_graph, module=module))

    def call(inputs: list[Any]) -> Sequence[Any]:
        inputs[:] = [inputs[n] for n in used]
        return function(inputs)

    return call


class _Rebasing:
    def __init__(self, graph: Graph, numbers: Numbering, tokens: int, residuals: Residuals) -> None:
        self._graph, self._numbers, self._nodes = graph, numbers, list(graph.nodes)
        inputs = graph.find_nodes(op="placeholder")[tokens:]
        self._start = self._nodes[tokens + len(inputs)]
        self._gone = {node for node in inputs[: residuals.first] if isinstance(node.meta.get("val"), Tensor)}
        self._gone -= {inputs[position] for position in residuals.floats}
        self._integers = integer_inputs(graph)
        self._has_run = {numbers[origin] for origin in residuals.origins if not origin.in_backward}
        saved = [node for node in residuals.backward.graph.find_nodes(op="placeholder") if not is_tangent(node)]
        self._copies: dict[Node, Any] = {
            node: residuals.integers.get(n, inputs[n]) for n, node in enumerate(saved, residuals.first)
        }
        self._known: dict[Hashable, list[Node]] = {}
        for node in _recomputable(residuals.backward.graph):
            if node.meta.get(ORIGIN) and isinstance(node.meta.get("val"), Tensor) and not is_view(node):
                self._known.setdefault(numbers[node.meta[ORIGIN]], []).append(node)
        self._leaving = {storage_key(node.meta.get("val")) for node in graph.output_node().all_input_nodes}
        self._lost: dict[Node, Node] = {}  # Each value that cannot be had, and the input or call that it lacks.

    def run(self) -> None:
        for node in self._nodes:
            with self._graph.inserting_before(self._start if node.op == "placeholder" else node):
                self._visit(node)
        if cause := self._lost.get(self._graph.output_node()):
            reader = cause if cause.op != "placeholder" else next(filter(self._lost.__contains__, cause.users))
            raise Unrepresentable("that needs a value which the forward pass has not saved", source_line(reader))
        for node in reversed(self._nodes):
            is_past = node in self._lost or self._number(node) in self._has_run
            if is_past and node.op == "call_function" and not node.users:
                self._graph.erase_node(node)
        self._graph.eliminate_dead_code()

    def _visit(self, node: Node) -> None:
        if is_view(node):
            _follow_source(node)
        if (
            node.target in SIZE_QUERIES
            and (size := add_size(self._graph, node.meta["val"], self._integers)) is not None
        ):
            for user in list(node.users):
                replace_argument(user, node, size)
        elif self._is_spent_token(node):
            token = node.all_input_nodes[0].all_input_nodes[0]
            replace_argument(self._graph.output_node(), node, None)
            node.replace_all_uses_with(token)
        elif found := self._add_known(node):
            node.replace_all_uses_with(found)
            found.meta[ORIGIN] = node.meta[ORIGIN]
        elif node in self._gone or (not node.meta[ORIGIN].is_repeatable and self._number(node) in self._has_run):
            self._lost[node] = node
        else:
            place = _layout_operand(node)
            if place is not None and node.args[place] in self._lost and (empty := self._add_empty(node.args[place])):
                node.update_arg(place, empty)
            if lacking := next((each for each in node.all_input_nodes if each in self._lost), None):
                self._lost[node] = self._lost[lacking]

    def _number(self, node: Node) -> Hashable:
        return self._numbers[node.meta[ORIGIN]]

    def _is_spent_token(self, node: Node) -> bool:
        """Whether the node is the token from an effect that has already happened."""
        is_token = (
            node.target is operator.getitem and node.all_input_nodes[0].target is with_effects and not node.args[1]
        )
        return is_token and self._number(node) in self._has_run

    def _add_known(self, node: Node) -> Node | None:
        """The node's value in its own layout, from the residuals. A result stays a new tensor."""
        value: Any = node.meta.get("val")
        is_at_hand = is_view(node) and node.all_input_nodes[0] not in self._lost
        if is_at_hand or storage_key(value) is None or storage_key(value) in self._leaving:
            return None
        candidates = [self._add_copy(each) for each in self._known.get(self._number(node), ())]
        for each in candidates:
            if same_form(each.meta["val"], value):
                return each
        footprint = Footprint.of(value)
        is_plain = expression_of(footprint.start) == 0 and not footprint.may_overlap_itself()
        if candidates and is_plain and not any(lazy_bits(value)) and (empty := self._add_empty(node)):
            return add_call(self._graph, aten.copy.default, empty, candidates[0])
        return None

    def _add_copy(self, known: Node) -> Any:
        """Recompute a value as the backward graph does."""
        pending = [known]
        while pending:
            if (node := pending[-1]) in self._copies:
                pending.pop()
            elif missing := [each for each in node.all_input_nodes if each not in self._copies]:
                pending += missing
            else:
                args, kwargs = map_arg((node.args, node.kwargs), self._copies.__getitem__)
                self._copies[node] = add_call(self._graph, node.target, *args, **kwargs)  # type: ignore[arg-type]
        return self._copies[known]

    def _add_empty(self, model: Any) -> Node | None:
        return add_empty(self._graph, model.meta["val"], self._integers)


def _recomputable(backward: Graph) -> list[Node]:
    """The residuals, and the values that backward makes of them alone."""
    found: dict[Node, None] = {}
    for node in backward.nodes:
        is_call = node.op == "call_function" and not is_seeded(node.target) and not node.meta.get("unbacked_bindings")
        if (is_call and found.keys() >= {*node.all_input_nodes}) or (node.op == "placeholder" and not is_tangent(node)):
            found[node] = None
    return list(found)


def _follow_source(view: Node) -> None:
    """Put a view on the fake storage of what has replaced its source. Later stages tell aliases by that."""
    sources, values = (tree_leaves(node.meta["val"]) for node in (view.all_input_nodes[0], view))
    if values and storage_key(values[0]) != storage_key(sources[0]):
        view.meta["val"] = tree_map(lambda value: on_storage(value, sources[0]), view.meta["val"])


def _layout_operand(node: Node) -> int | None:
    """The position of an operand whose elements the call does not read."""
    if node.target is aten.copy.default or takes_only_a_shape(node):
        return 0
    return 1 if node.target in POOLS else None
