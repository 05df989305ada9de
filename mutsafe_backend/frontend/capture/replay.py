"""Builds a graph's function from the record of an earlier trace, which another process may have made.

A record serves forward and the stored variants of backward. For anything else, such as a second derivative, the graph
is traced again from the inputs that it had then, and so is cut in the same place.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from ...compat.aot import editable_copy
from ...compat.autograd import ambient_settings
from ...compat.caches import load_examples, new_fake_mode
from ...compat.compile_lock import WouldDeadlock, compiling_apart
from ...compat.dynamo import without_float_restarts
from ...compat.inspection import held_tensors
from ...errors import MutsafeError
from ..aot_graph import AOTGraph, BoxedFunction
from ..guards.runtime_wrappers import lacks_memory, run_untracked
from ..refusals import LOCK_IS_HELD, Refusals
from ..source import first_line
from .lazy_backward import BackwardVariant, VariantStore, serving
from .record import BackwardRecord, Record, digest_of_cut
from .trace import Stages, Tracing, with_derivatives
from .unused_results import Tangents, absent_tangents


def replay(record: Record, graph: GraphModule, retrace: "Retrace") -> Callable[..., Sequence[Any]]:
    forward = run_untracked(record.forward) if record.is_untracked else record.forward
    backward = record.backward and _stored_backward(record.backward, retrace)
    function = record.wrappers.around(forward, backward, lambda: retrace().gradients.forward.backward.module)
    if held_tensors(graph):
        function = partial(function, *held_tensors(editable_copy(graph)).values())  # A copy has only those in use.
    if record.backward is None:
        return function
    sources, keeping = record.backward.sources, record.backward.keeping
    return with_derivatives(function, graph, sources, keeping, lambda: retrace().gradients, retrace.refusals)


def _stored_backward(record: BackwardRecord, retrace: "Retrace") -> BoxedFunction:
    variants: dict[Tangents, BackwardVariant | None] = {}

    def call(inputs: list[Any]) -> Sequence[Any]:
        absent = absent_tangents(record.slots) if record.slots else frozenset()
        if absent not in variants:
            variants[absent] = serving(retrace.store, absent)
        if (variant := variants[absent]) and not any(lacks_memory(inputs[n]) for n in record.dense_tangents):
            return variant.run(inputs, absent)
        traced = retrace().backward
        assert traced
        return traced(inputs)

    return call


class Retrace:
    """Traces a recorded graph again when first called, under the settings of the call that it was loaded for."""

    def __init__(
        self,
        record: Record,
        graph: GraphModule,
        examples: bytes,
        stages: Stages,
        refusals: Refusals,
        store: VariantStore,
        discard: Callable[[], None],
    ) -> None:
        self._record, self._graph, self._examples, self._stages = record, graph, examples, stages
        self.refusals, self.store, self._discard = refusals, store, discard
        self._grad_mode, self._settings = torch.is_grad_enabled(), ambient_settings()
        self._tracing: Tracing | None = None

    def __call__(self) -> Tracing:
        if self._tracing:
            return self._tracing
        mode = new_fake_mode()

        def work() -> Tracing:
            if not self._tracing:  # Another thread may have done it while this one waited.
                examples = load_examples(self._examples, mode)
                with self._settings(), torch.set_grad_enabled(self._grad_mode), without_float_restarts(mode):
                    tracing = self._trace(examples)
                assert mode.shape_env
                mode.shape_env.freeze()  # Dynamo checks the guards of the first trace, and no more.
                self._tracing = tracing
            return self._tracing

        try:
            return compiling_apart(mode, work)
        except WouldDeadlock:
            raise self._failure(LOCK_IS_HELD) from None

    def _trace(self, examples: Sequence[Any]) -> Tracing:
        def compile_aot_graph(aot_graph: AOTGraph) -> BoxedFunction:
            is_known = aot_graph.kind == "forward" and not aot_graph.is_gradient
            return self._record.forward if is_known else self._stages.compile_aot_graph(aot_graph)

        tracing = Tracing(replace(self._stages, compile_aot_graph=compile_aot_graph), self.refusals, self.store)
        tracing.run(self._graph, examples)
        assert self._record.backward
        if digest_of_cut(tracing.forward.module) != self._record.backward.cut:
            self._discard()
            raise self._failure("it now saves other values, as when a setting has changed since forward")
        return tracing

    def _failure(self, reason: str) -> MutsafeError:
        line = first_line(self._graph.graph)
        return MutsafeError(f"this backward pass needs a stored graph traced again, but {reason}, at {line}")
