"""Stage 2: trace forward and backward into one pure graph, with nothing decomposed, and compile its parts."""

import traceback
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...compat import aot
from ...compat.aot_wrappers import Wrappers, recording_wrappers
from ...compat.autograd import ambient_settings
from ...compat.calls import call_name, nested_nodes
from ...compat.dynamo import is_python_float
from ...compat.fakes import GuardNeeded
from ...compat.min_cut import is_tangent
from ...compat.python_dispatch import python_kernels_in_this_thread
from ...compat.schemas import with_effects
from ...compat.tensor_state import hint_of, is_autograd_view, is_wrapper, storage_key
from ...quirks import Remedy, entries
from ..aot_graph import AOTGraph, BoxedFunction
from ..derivatives.differentiable import differentiable
from ..derivatives.gradient_graph import STANDS_FOR_INPUT
from ..derivatives.gradients import Forward, Gradients, Keeping, is_plain
from ..derivatives.hidden_paths import note_results
from ..derivatives.numbering import Origin, record_origins
from ..derivatives.residuals import Residuals, on_used_inputs, rebase
from ..guards.runtime_wrappers import dense_tangents, hide_from_autograd, must_be_untracked, unless_batched
from ..partition.cut import ShowPass, partition, private_residuals
from ..partition.recomputation import Recomputation
from ..passes.channels_last import prefer_channels_last
from ..passes.mutation_check import check_mutations
from ..passes.rng_ordering import remove_anchors
from ..passes.zero_gradients import without_zero_gradients
from ..refusals import Refusals, Unrepresentable
from .dynamo_calls import may_address_storage
from .fixups import own_python_kernels
from .lazy_backward import LazyBackward, VariantStore
from .mutation_analysis import MutationAnalysis
from .observer import Observer
from .record import BackwardRecord, Effects, Record, Traced, digest_of_cut
from .torch_limits import refusal_of_gradient
from .unused_results import noting_absent_gradients

CompileGraph = Callable[[GraphModule, Sequence[Any], Refusals], Traced]


@dataclass(frozen=True)
class Stages:
    """What a trace hands its graphs to: the partitioner's advisers, and stages 4 to 10."""

    compile_aot_graph: Callable[[AOTGraph], BoxedFunction]
    fusible: Container[Any]
    passes: Callable[[], ShowPass]


def trace(tracing: "Tracing", graph: GraphModule, inputs: Sequence[Any], examples: Sequence[Any]) -> Traced:
    """Trace, partition and compile Dynamo's graph. If it raises Unrepresentable, nothing has been compiled yet."""
    try:
        function = tracing.run(graph, examples)
    except Exception:
        aot.forget_failed_trace()
        aot.guard_inputs_as_they_arrive(graph, inputs)
        raise
    nodes, stored = nested_nodes(graph), tracing.analysis.inputs
    addressed = {each.position: each.addressed_at for each in stored if each.addressed_at and not each.wrapped}
    addressed = addressed if any(map(may_address_storage, nodes)) else {}
    offsets = {position: examples[position].storage_offset() for position in addressed}
    read_outside = [each.position for each in stored if each.read_outside]
    effects = Effects(
        written={each.position: each.written_at for each in stored if each.written_at},
        copied_back=dict(tracing.copied_back()),
        versioned=tracing.analysis.versioned,
        addressed=addressed,
        read_outside=read_outside,
        differentiates=tracing.forward_results is not None or "grad" in map(call_name, nodes),
        has_ordered_calls=tracing.has_ordered_calls,
        offsets={position: offset for position, offset in offsets.items() if isinstance(offset, int)},
        room={n: hint_of(examples[n].untyped_storage().nbytes()) for n in read_outside if addressed},
    )
    return Traced(function, examples, effects)


def separate_examples(graph: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Fake inputs, each on a storage of its own. AOTAutograd would merge those that share one, and not guard that."""
    sharing, keep_places = Counter(map(storage_key, inputs)), any(map(may_address_storage, nested_nodes(graph)))

    def example(value: Any, placeholder: Node) -> Any:
        if storage_key(value) is None or is_wrapper(value):
            return value
        fake = aot.fake_of(value)
        layout = aot.with_dynamos_symbols(fake, placeholder)
        starts_at_zero = isinstance(fake.storage_offset(), int) and fake.storage_offset() == 0
        if layout is fake and starts_at_zero and sharing[storage_key(value)] == 1 and not is_autograd_view(fake):
            return fake
        return aot.on_own_storage(fake, keep_place=keep_places, layout=layout)

    return list(map(example, inputs, graph.graph.find_nodes(op="placeholder")))


class Tracing:
    """One run of AOTAutograd, and the calls that it makes back to us. With `residuals`, the graph is a gradient."""

    def __init__(
        self, stages: Stages, refusals: Refusals, store: VariantStore | None = None, residuals: Residuals | None = None
    ) -> None:
        self._stages, self._refusals, self._store, self._residuals = stages, refusals, store, residuals
        self.analysis = MutationAnalysis()
        self._observer = Observer(self.analysis)
        self.forward: AOTGraph
        self._compiled_forward: BoxedFunction
        self._wrappers: Wrappers
        self.backward: LazyBackward | None = None
        self.gradients: Gradients
        self.forward_results: int | None = None  # None unless the graph has a backward pass.
        self.has_ordered_calls = False
        self._tangent_slots: dict[int, aot.GradientSource] = {}
        self._origins: list[Origin] = []
        self._private: list[int] = []
        self._backward: AOTGraph | None = None
        self._is_compiling = self._is_second_order = False

    def run(self, graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        grad_mode, settings = torch.is_grad_enabled(), ambient_settings()
        self._is_second_order = bool(self._residuals) or "grad" in map(call_name, graph.graph.nodes)
        function = self._run_aot_autograd(graph, examples)
        if self._backward is None:
            return function
        forward = Forward(
            graph,
            [each if is_plain(each) else NotImplemented for each in examples],  # Those are the caller's own tensors.
            aot.fake_mode_for(*examples),
            grad_mode,
            settings,
            self._origins,
            written={each.position for each in self.analysis.inputs if each.written_at},
            reached=self.analysis.reached,
            floats=[n for n, node in enumerate(graph.graph.find_nodes(op="placeholder")) if is_python_float(node)],
            inherited=self._residuals.first if self._residuals else 0,
            backward=self._backward,
            sources=self._tangent_slots,
            private=self._private,
        )
        gradients = self.gradients = Gradients(forward, self._compile_gradient)
        return with_derivatives(
            function, graph, self._tangent_slots, forward.keeping, lambda: gradients, self._refusals
        )

    def record(self, effects: Effects) -> Record:
        backward = None
        if self._backward and self.backward:
            cut, keeping = digest_of_cut(self.forward.module), self.gradients.forward.keeping
            dense = list(dense_tangents(self._backward))
            backward = BackwardRecord(cut, self.backward.slots, dense, self._tangent_slots, keeping)
        return Record(self._compiled_forward, must_be_untracked(self.forward), self._wrappers, effects, backward)

    def _run_aot_autograd(self, graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Sequence[Any]]:
        try:
            with (
                self._observer.installed(),
                python_kernels_in_this_thread(own_python_kernels()),
                recording_wrappers(lambda position: position in self.analysis.reached) as recorded,
            ):
                function = aot.run_aot_autograd(
                    self._with_forward_markers(graph), examples, partition=self._partition, compile_module=self._compile
                )
            self._wrappers = recorded[-1]
            return function
        except RuntimeError as error:
            known = (quirk for quirk in entries(Remedy.REFUSE_ERROR) for words in quirk.listed if words in str(error))
            reason = next((quirk.fix for quirk in known), None)
            if reason is None or not _came_from_backward(error) or self._residuals:
                raise
            raise Unrepresentable(reason, self.analysis.last_write) from error

    def _compile_gradient(
        self, graph: GraphModule, examples: Sequence[Any], residuals: Residuals
    ) -> Callable[..., Sequence[Any]]:
        tracing = Tracing(self._stages, self._refusals, residuals=residuals)
        try:
            return tracing.run(graph, examples)
        except Exception as error:
            aot.forget_failed_trace()
            is_ours = tracing._is_compiling and not isinstance(error, GuardNeeded)
            if is_ours or isinstance(error, Unrepresentable):  # Our own stages must not fail unseen.
                raise
            raise refusal_of_gradient(error, graph) from error

    def copied_back(self) -> tuple[tuple[int, str], ...]:
        inputs = self.analysis.inputs
        return tuple((each.position, each.written_at) for each in inputs if each.copied_back and each.written_at)

    def _with_forward_markers(self, module: GraphModule) -> GraphModule:
        """A copy of the graph that tells the mutation analysis where the forward pass begins and ends."""
        analysis, module = self.analysis, aot.editable_copy(module)
        graph = module.graph

        def begin_forward(arguments: Sequence[Any]) -> None:
            analysis.begin_forward(arguments)

        def end_forward(results: Sequence[Any]) -> None:
            analysis.end_forward(results)

        placeholders = graph.find_nodes(op="placeholder")
        first = next(node for node in graph.nodes if node.op != "placeholder" and STANDS_FOR_INPUT not in node.meta)
        with graph.inserting_before(first):
            graph.call_function(begin_forward, (placeholders,))
        with graph.inserting_before(graph.output_node()):
            graph.call_function(end_forward, graph.output_node().args)
        return module

    def _partition(self, joint: GraphModule, joint_inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        self.forward_results = settings["num_fwd_outputs"]
        with self._observer.suspended():
            tokens = self._receive(joint)
            private = [tokens + n for n in self._residuals.private] if self._residuals else []
            recomputation, show = Recomputation(self._stages.fusible), self._stages.passes()
            forward, backward = partition(
                joint, joint_inputs, self.analysis, recomputation, show, private=private, **settings
            )
        self._private = private_residuals(forward, settings["num_fwd_outputs"], private)
        if any(each.read_outside for each in self.analysis.inputs):  # A copy would lack the elements around it.
            inputs = backward.graph.find_nodes(op="placeholder")
            self._private = [n for n, node in enumerate(inputs) if not is_tangent(node)]
        return forward, backward

    def _receive(self, module: GraphModule) -> int:
        """Check a traced graph, and cut the forward pass off a gradient. Returns how many inputs are tokens."""
        effects = module.graph.find_nodes(op="call_function", target=with_effects)
        firsts = (effect.all_input_nodes[0] for effect in effects)
        tokens = sum(node.op == "placeholder" and not is_tangent(node) for node in firsts)
        self._is_compiling = True
        check_mutations(module, stage="joint graph")
        self._origins = record_origins(module.graph, tokens)
        if self._residuals:
            rebase(module, self._origins, tokens, self._residuals)
        return tokens

    def _compile(self, kind: Any, module: GraphModule, donated: frozenset[int]) -> BoxedFunction:
        with self._observer.suspended():
            if kind == "inference":
                self._receive(module)
            remove_anchors(module)
            if kind == "inference":
                prefer_channels_last(module.graph)
        self.has_ordered_calls |= bool(module.graph.find_nodes(op="call_function", target=with_effects))
        aot_graph = AOTGraph(kind, module, donated=donated)
        if kind == "forward":
            self._tangent_slots = aot.tangent_slots()
            aot_graph = replace(aot_graph, copied_back=self.copied_back(), results=self.forward_results)
        if kind == "backward":
            self._backward = aot_graph
            if self._is_second_order:
                aot_graph = replace(aot_graph, module=without_zero_gradients(module))
            self.backward = LazyBackward(
                aot_graph, self._tangent_slots, self._compile_unobserved, self._wrap, self._refusals, self._store
            )
            return self.backward
        self.forward = aot_graph
        if self._residuals:
            return on_used_inputs(
                replace(aot_graph, is_gradient=True), lambda used: self._wrap(used, self._compile_unobserved(used))
            )
        self._compiled_forward = self._compile_unobserved(aot_graph)
        return self._wrap(aot_graph, self._compiled_forward)

    def _compile_unobserved(self, aot_graph: AOTGraph) -> BoxedFunction:
        with self._observer.suspended():
            return self._stages.compile_aot_graph(aot_graph)

    def _wrap(self, aot_graph: AOTGraph, function: BoxedFunction) -> BoxedFunction:
        with self._observer.suspended():
            checked = unless_batched(aot_graph, function, self._refusals)
            return hide_from_autograd(aot_graph, checked, self.analysis.versioned_in_backward())


def with_derivatives(
    function: Callable[..., Sequence[Any]],
    graph: GraphModule,
    sources: Mapping[int, aot.GradientSource],
    keeping: Keeping,
    gradients: Callable[[], Gradients],
    refusals: Refusals,
) -> Callable[..., Sequence[Any]]:
    """Wrap the function that AOTAutograd has just built, for higher derivatives and for absent gradients."""
    node_type = aot.latest_autograd_function()
    note_results(node_type, graph, sources)
    function = differentiable(function, node_type, keeping, gradients, refusals)
    return noting_absent_gradients(function) if sources else function


def _came_from_backward(error: BaseException) -> bool:
    return any(frame.f_code is torch.autograd.grad.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
