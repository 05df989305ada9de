"""Takes the views off a graph's results, to be rebuilt after it by the user's own calls.

Left to AOTAutograd, a returned view may get the wrong strides, dtype, base or version counter. Made from the
real input or intermediate by the calls that eager makes, it cannot.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ...compat.calls import call_name, example_of
from ...compat.dynamo import set_grad_enabled
from ...compat.tensor_state import FakeTensor, StorageKey, is_autograd_view, storage_key
from .dynamo_calls import changes_metadata, may_return_alias, takes_tensors_as_models, written_operands

# From the graph's arguments and its remaining results, the results that Dynamo expects.
Rebuild = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


def split_off_views(module: GraphModule) -> Rebuild | None:
    """Edit the graph so that it returns no plain view. Returns what rebuilds the views, or None if there were none."""
    output = module.graph.output_node()
    origins = _Origins(module.graph)
    results = output.args[0]
    assert isinstance(results, Sequence)
    if not any(isinstance(result, Node) and origins.is_rebuilt(result) for result in results):
        return None
    epilogue = _Epilogue(module.graph, origins)
    rebuild = epilogue.finish(results)
    output.args = (tuple(epilogue.exported),)
    for step in reversed(module.graph.nodes):
        # The analysis has to judge a differentiable `as_strided`, even if nothing in the graph uses it.
        is_judged = call_name(step) == "as_strided" and _requires_grad(example_of(step))
        if step in epilogue.steps and not step.users and not is_judged:
            module.graph.erase_node(step)
    return rebuild


class _Origins:
    """Where each tensor of Dynamo's graph comes from, read off its example values."""

    def __init__(self, graph: Graph) -> None:
        self._first: dict[Node, Node] = {}
        self._relaid: set[StorageKey | None] = set()
        self.grad_mode: dict[Node, bool] = {}
        enabled = torch.is_grad_enabled()
        for node in graph.nodes:
            if isinstance(example_of(node), Tensor) and may_return_alias(node):
                operands = (_writing_call(node) or node).all_input_nodes
                same = next((each for each in operands if example_of(each) is example_of(node)), node)
                self._first[node] = self.first(same)
            if node.target is set_grad_enabled:
                enabled = node.args[0]
            elif changes_metadata(node):
                self._relaid.add(_storage(node.all_input_nodes[0]))
            self.grad_mode[node] = enabled
        results = {id(value): value for node in graph.output_node().all_input_nodes for value in [example_of(node)]}
        self.differentiable = {storage_key(value) for value in results.values() if _requires_grad(value)}
        shared = {key for key, count in Counter(map(storage_key, results.values())).items() if count > 1}
        inputs = {_storage(node) for node in graph.find_nodes(op="placeholder")}
        # Any other view is the only way to its storage, so nobody can tell it from a tensor of its own.
        self._observable = (self.differentiable | shared | inputs) - self._relaid - {None}

    def first(self, node: Node) -> Node:
        """The node that made this node's tensor. An in-place call or an idle cast returns an earlier one."""
        return self._first.get(node, node)

    def is_rebuilt(self, node: Node) -> bool:
        first = self.first(node)
        return isinstance(example_of(first), Tensor) and (first.op == "placeholder" or self.is_view(first))

    def is_view(self, node: Node) -> bool:
        value = example_of(node)
        if type(value) is not FakeTensor or storage_key(value) not in self._observable:
            return False
        if value.requires_grad and not is_autograd_view(value):
            return False  # It has a history of its own.
        if _writing_call(node):
            return False
        call = _pieces_call(node) or node
        operands = call.all_input_nodes
        return (
            may_return_alias(call)
            and not call.meta.get("unbacked_bindings")
            and all("example_value" in operand.meta and _storage(operand) not in self._relaid for operand in operands)
            and any(_storage(operand) == storage_key(value) for operand in operands)
        )


class _Epilogue:
    """Builds the graph that runs after the compiled one, and makes the returned views again."""

    def __init__(self, body: Graph, origins: _Origins) -> None:
        self._body, self._origins, self._graph = body, origins, Graph()
        self._arguments, self._results = self._graph.placeholder("arguments"), self._graph.placeholder("results")
        self._positions = {node: n for n, node in enumerate(body.find_nodes(op="placeholder"))}
        self._grad_mode = origins.grad_mode[body.output_node()]
        self._values: dict[Node, Any] = {}
        self.exported: list[Node] = []
        self.steps: set[Node] = set()

    def finish(self, results: Sequence[Any]) -> Rebuild:
        values = map_arg(tuple(results), self._value)
        self._enter_grad_mode_of(self._body.output_node())
        self._graph.output(values)
        return GraphModule({}, self._graph).forward

    def _value(self, node: Node) -> Any:
        node = self._origins.first(node)
        if node not in self._values:
            if node in self._positions:
                self._values[node] = self._item(self._arguments, self._positions[node])
            elif self._origins.is_view(node):
                self._replay(node)
            else:
                self._values[node] = self._export(node, example_of(node))
        return self._values[node]

    def _replay(self, step: Node) -> None:
        if (call := _pieces_call(step)) and call not in self._values:
            self._replay(call)
        positions = {each: self._export_as_read(each, step) for each in _read_by_value(step)}
        args, kwargs = map_arg((step.args, step.kwargs), lambda each: positions.get(each) or self._value(each))
        self._enter_grad_mode_of(step)
        self._values[step] = self._graph.create_node(step.op, step.target, args, kwargs)
        self.steps.add(step)

    def _export_as_read(self, operand: Node, step: Node) -> Any:
        """Export a copy of `operand` as `step` read it, since the graph may change it: `row = table[i]; i += 1`."""
        with self._body.inserting_before(step):
            return self._export(self._body.call_method("clone", (operand,)), None)

    def _export(self, node: Node, example: Any) -> Any:
        with self._body.inserting_before(self._body.output_node()):
            if isinstance(example, tuple):  # A shape. AOTAutograd returns only flat values.
                items = [self._body.call_function(operator.getitem, (node, n)) for n in range(len(example))]
                return tuple(map(self._export, items, example))
            if _requires_grad(example) and storage_key(example) not in self._origins.differentiable:
                node = self._body.call_method("detach", (node,))
        self.exported.append(node)
        return self._item(self._results, len(self.exported) - 1)

    def _item(self, sequence: Node, index: int) -> Node:
        return self._graph.call_function(operator.getitem, (sequence, index))

    def _enter_grad_mode_of(self, node: Node) -> None:
        if self._origins.grad_mode[node] != self._grad_mode:
            self._grad_mode = self._origins.grad_mode[node]
            self._graph.call_function(set_grad_enabled, (self._grad_mode,))


def _read_by_value(view: Node) -> list[Node]:
    """The tensors that a view call takes numbers from."""
    if takes_tensors_as_models(view):
        return []
    tensors = [each for each in view.all_input_nodes if isinstance(example_of(each), Tensor)]
    return [each for each in tensors[1:] if not example_of(each).is_floating_point()]


def _pieces_call(node: Node) -> Node | None:
    """The call, such as a split, that returned the sequence from which this node takes one tensor."""
    source = node.args[0] if call_name(node) == "getitem" else None
    return source if isinstance(source, Node) and isinstance(example_of(source), tuple | list) else None


def _writing_call(node: Node) -> Node | None:
    """The call, such as a foreach in place, that wrote the tensor which this node takes from its results."""
    call = _pieces_call(node)
    return call if call and written_operands(call) else None


def _storage(node: Node) -> StorageKey | None:
    return storage_key(example_of(node))


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
