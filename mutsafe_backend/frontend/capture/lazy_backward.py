"""Compiles the backward graph when it is first run, in a bounded number of variants."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...compat.compile_lock import WouldDeadlock, compiling_later
from ...compat.tensor_state import untracked
from ..aot_graph import AOTGraph, BoxedFunction
from ..passes.mutation_check import updated_inputs
from ..refusals import LOCK_IS_HELD, Refusals, Unrepresentable
from ..source import first_line
from .unused_results import MaskedBackward, Tangents, absent_tangents, pruned

MOST_PRUNED = 8

_NONE: Tangents = frozenset()


class LazyBackward:
    """One backward graph, and what has been compiled for it.

    The first `MOST_PRUNED` patterns of absent gradients each get a graph without the dead work. All further patterns
    share one masked graph. `slots` says which of the autograd node's gradients each tangent is.
    """

    def __init__(
        self,
        aot_graph: AOTGraph,
        slots: Collection[int],
        compile_aot_graph: Callable[[AOTGraph], BoxedFunction],
        refusals: Refusals,
    ) -> None:
        self._aot_graph, self._compile_aot_graph, self._refusals = aot_graph, compile_aot_graph, refusals
        self._compiling = compiling_later()
        has_patterns = len(slots) > 1 and len(aot_graph.tangents) == len(slots) and not updated_inputs(aot_graph.module)
        self._slots = dict(zip(aot_graph.tangents, slots)) if has_patterns else {}
        self._variants: dict[Tangents, BoxedFunction] = {}
        self._masked: tuple[MaskedBackward, BoxedFunction] | None = None
        inputs = aot_graph.module.graph.find_nodes(op="placeholder")
        if not has_patterns and any(isinstance(node.meta.get("val"), torch.SymInt) for node in inputs):
            self._compile(_NONE)  # A decomposition may need a guard, and Dynamo takes none once it has returned.

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        absent = absent_tangents(self._slots) if self._slots else _NONE
        if not self._serves(absent):
            try:
                self._compile(absent)
            except WouldDeadlock:
                return self._run_uncompiled(inputs, absent)
        if variant := self._variants.get(absent):
            return variant(inputs)
        assert self._masked is not None
        graph, compiled = self._masked
        return graph.call(compiled, inputs, absent)

    def _serves(self, absent: Tangents) -> bool:
        return absent in self._variants or bool(absent and self._masked)

    def _compile(self, absent: Tangents) -> None:
        aot_graph = self._aot_graph
        with self._compiling():
            if self._serves(absent):  # Another thread has compiled it while this one waited.
                return
            if not absent:
                self._variants[absent] = self._compile_aot_graph(aot_graph)
            elif len(self._variants.keys() - {_NONE}) < MOST_PRUNED:
                self._variants[absent] = self._compile_aot_graph(
                    replace(aot_graph, module=pruned(aot_graph.module, absent))
                )
            else:
                masked = MaskedBackward(aot_graph.module)
                self._masked = masked, self._compile_aot_graph(replace(aot_graph, module=masked.module))

    def _run_uncompiled(self, inputs: list[Any], absent: Tangents) -> Sequence[Any]:
        module = self._aot_graph.module
        self._refusals.announce(Unrepresentable(LOCK_IS_HELD, first_line(module.graph)))
        graph = pruned(module, absent) if absent else module
        with untracked():
            return graph(*inputs)
