"""Finds the first decomposition or kernel whose result diverges from the AOT graph that it was made from."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node, map_arg

from ...codegen.emitter import Batch, Built, Emitter
from ...codegen.launcher import build_launcher
from ...codegen.targets import Targets
from ...frontend.source import source_line
from ...ir.kernel import Kernel
from ...ir.layout import Layout
from ...ir.statements import Update
from ...ir.values import Origin, Value
from ...options import Decompositions, Options
from ...runtime.tensors import view
from ..record import Compilation
from ..sandbox.observation import observe
from ..sandbox.rounding import Tolerance
from .value_to_node import NodeResult, input_name, value_to_node


def first_divergence(compilation: Compilation, inputs: Sequence[Any], options: Options) -> str | None:
    """Runs the AOT graph on copies of its inputs, and describes the first wrong decomposition or kernel, if any."""
    named = {input_name(n): each.detach() if isinstance(each, Tensor) else each for n, each in enumerate(inputs)}
    with torch.no_grad():
        return _wrong_decomposition(compilation, named, options.decompositions) or _wrong_kernel(
            compilation, named, Targets(options).emitter
        )


def _wrong_decomposition(compilation: Compilation, inputs: Mapping[str, Any], table: Decompositions) -> str | None:
    module = compilation.aot_graph.module
    nodes = [node for node in module.graph.nodes if node.target in table]
    env: dict[str, Any] = {}
    if not nodes or observe(lambda *copies: env.update(_node_values(module, *copies)), inputs, order=0).error:
        return None
    for node in nodes:
        function, operands = table[node.target], {each.name: env[each.name] for each in node.all_input_nodes}
        tolerance, expected = _reference(functools.partial(_call_as, node, node.target), operands)
        actual = observe(functools.partial(_call_as, node, function), operands, order=0).tensors
        for name in expected.keys() & actual.keys():
            if mismatch := tolerance.mismatch(name, actual[name]):
                kernel, culprit = _kernel_with_pieces_of(node, compilation), getattr(function, "__qualname__", function)
                lead = _describe(compilation, kernel) if kernel else f"The fault is at {source_line(node)}"
                return f"{lead}\nThe decomposition {culprit} of {node.target} is wrong there: its {name} {mismatch}"
    return None


def _kernel_with_pieces_of(node: Node, compilation: Compilation) -> Kernel | None:
    pieces = (each for each in compilation.decomposed.graph.nodes if each.meta.get("original_aten") is node.target)
    origins = {Origin(str(piece.target), source_line(node)) for piece in pieces}
    return next((kernel for kernel in _kernels(compilation) if origins.intersection(kernel.origins)), None)


def _call_as(node: Node, function: Callable[..., Any], *operands: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), dict(zip(node.all_input_nodes, operands)).__getitem__)
    return function(*args, **kwargs)


def _wrong_kernel(
    compilation: Compilation, inputs: Mapping[str, Any], emitter_for: Callable[[torch.device], Emitter]
) -> str | None:
    tolerance, expected = _reference(functools.partial(_node_values, compilation.decomposed), inputs)
    node_results = {value: each for value, each in value_to_node(compilation).items() if each.name in expected}
    probe = _Probe(node_results, expected)
    plan, externals = compilation.plan, compilation.launcher.externals
    launcher = build_launcher(plan, externals, lambda device: probe.around(emitter_for(device)), trusts_inputs=False)
    observe(lambda *copies: launcher.run(list(copies)), inputs, order=0)

    unchecked: dict[Value, list[Kernel]] = {}  # The kernels behind a value whose results could not be compared.
    for kernel in _kernels(compilation):
        suspects = list(dict.fromkeys(each for value in kernel.values for each in unchecked.get(value, ())))
        for store in kernel.stores:
            if store.result not in probe.written:
                unchecked[store.result] = [*suspects, kernel]
            elif mismatch := tolerance.mismatch(node_results[store.result].name, probe.written[store.result]):
                lines = [_describe(compilation, kernel), f"Its result of {store.origin.operator} {mismatch}"]
                if suspects:
                    names = ", ".join(suspect.name for suspect in suspects)
                    lines.append(f"It depends on results of {names} that eager has nothing to compare with")
                return "\n".join(lines)
    return None


def _reference(function: Callable[..., Any], inputs: Mapping[str, Any]) -> tuple[Tolerance, dict[str, Tensor]]:
    expected = observe(function, inputs, order=0).tensors
    return Tolerance(expected, lambda seed: observe(function, inputs, order=0, seed=seed).tensors), expected


def _node_values(module: GraphModule, *inputs: Any) -> dict[str, Any]:
    """Runs the graph and returns each node's value by name. Inputs are cloned, since the graph may update them."""
    interpreter = Interpreter(module, garbage_collect_values=False)
    before = [each.clone() if isinstance(each, Tensor) else each for each in inputs]
    interpreter.run(*inputs, enable_io_processing=False)
    values = interpreter.env | dict(zip(module.graph.find_nodes(op="placeholder"), before))
    return {node.name: value for node, value in values.items() if node.op not in ("output", "get_attr")}


def _kernels(compilation: Compilation) -> list[Kernel]:
    return [step for step in compilation.fused.steps if isinstance(step, Kernel)]


def _describe(compilation: Compilation, kernel: Kernel) -> str:
    number, sources = _kernels(compilation).index(kernel), dict.fromkeys(origin.source for origin in kernel.origins)
    head = f"The first kernel that diverges is {kernel.name} ({compilation.aot_graph.kind} kernel {number}), from"
    return "\n    ".join([head, *sources])


class _Probe:
    """Wraps an emitter, to keep a copy of each value that a kernel writes and that eager computes too."""

    def __init__(self, node_results: Mapping[Value, NodeResult], expected: Mapping[str, Tensor]) -> None:
        self._node_results, self._expected = node_results, expected
        self.written: dict[Value, Tensor] = {}

    def around(self, emitter: Emitter) -> Emitter:
        def emit(batches: Sequence[Batch]) -> list[Built]:
            pairs = zip(batches, emitter(batches), strict=True)
            return [Built(built.sources, functools.partial(self._launch, batch, built)) for batch, built in pairs]

        return emit

    def _launch(self, batch: Batch, built: Built, *arguments: Any) -> int:
        failed = built.launch(*arguments)
        for value, memory in _stored(batch, arguments):
            if node_result := self._node_results.get(value):
                like = self._expected[node_result.name]
                self.written[value] = view(
                    memory, like.shape, _strides(node_result.layout, like), 0, like.dtype
                ).clone()
        return failed


def _stored(batch: Batch, arguments: Sequence[Any]) -> Iterator[tuple[Value, Tensor]]:
    """The values that a launch leaves complete, each with its memory."""
    start = 0
    for kernel in batch:
        memory = dict(zip(kernel.values, arguments[start:]))
        edited = {store.destination for store in kernel.stores if isinstance(store, Update)}
        yield from ((store.result, memory[store.result]) for store in kernel.stores if store.result not in edited)
        start += kernel.arity


def _strides(layout: Layout, like: Tensor) -> tuple[int, ...]:
    """The strides of `layout` at the sizes of `like`. Eager may order a dense tensor otherwise than the trace."""
    if not layout.is_dense:
        return like.stride()
    strides, step = [1] * like.ndim, 1
    for dim in reversed(layout.dims_outermost_first()):
        strides[dim], step = step, step * like.shape[dim]
    return tuple(strides)
