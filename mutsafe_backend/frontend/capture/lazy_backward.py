"""Compiles the backward graph when it is first run, in a bounded number of variants."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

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


class BackwardVariant(NamedTuple):
    """A compiled backward graph: for one pattern of absent gradients, or, with `masked`, for any."""

    function: BoxedFunction
    masked: MaskedBackward | None = None

    def run(self, inputs: list[Any], absent: Tangents) -> Sequence[Any]:
        return self.masked.call(self.function, inputs, absent) if self.masked else self.function(inputs)


class VariantStore(Protocol):
    """Keeps the variants of one backward graph for other processes, by pattern. None stands for the masked one."""

    def get(self, absent: Tangents | None) -> BackwardVariant | None: ...

    def put(self, absent: Tangents | None, variant: BackwardVariant) -> None: ...


def serving(known: VariantStore | dict[Tangents | None, BackwardVariant], absent: Tangents) -> BackwardVariant | None:
    """The variant for this pattern, or else the masked one if any gradient is absent."""
    return known.get(absent) or (known.get(None) if absent else None)


class LazyBackward:
    """One backward graph, and what has been compiled for it.

    The first `MOST_PRUNED` patterns of absent gradients each get a graph without the dead work. All further patterns
    share one masked graph. `slots` says which of the autograd node's gradients each tangent is, and `wrap` adds the
    checks that go around each call.
    """

    def __init__(
        self,
        aot_graph: AOTGraph,
        slots: Collection[int],
        compile_aot_graph: Callable[[AOTGraph], BoxedFunction],
        wrap: Callable[[AOTGraph, BoxedFunction], BoxedFunction],
        refusals: Refusals,
        store: VariantStore | None,
    ) -> None:
        self._aot_graph, self._compile_aot_graph, self._wrap = aot_graph, compile_aot_graph, wrap
        self._refusals, self._compiling = refusals, compiling_later()
        writes = bool(updated_inputs(aot_graph.module))
        self._store = None if writes else store  # The checks around one that writes need the graph.
        has_patterns = len(aot_graph.tangents) == len(slots) and not writes
        self.slots = dict(zip(aot_graph.tangents, slots)) if has_patterns else {}
        self._variants: dict[Tangents | None, BackwardVariant] = {}
        if len(self.slots) < 2 and any(isinstance(each, torch.SymInt) for each in aot_graph.examples):
            self._compile(_NONE)  # A decomposition may need a guard, and Dynamo takes none once it has returned.

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        absent = absent_tangents(self.slots) if self.slots else _NONE
        try:
            variant = serving(self._variants, absent) or self._compile(absent)
        except WouldDeadlock:
            return self._run_uncompiled(inputs, absent)
        return variant.run(inputs, absent)

    def compile_ahead(self) -> None:
        """Compile enough variants to serve every pattern."""
        self._compile(_NONE)
        if self.slots:
            self._add(None if len(self.slots) > 1 else frozenset(self.slots))

    def _compile(self, absent: Tangents) -> BackwardVariant:
        with self._compiling():
            has_room = not absent or len(self._variants.keys() - {_NONE}) < MOST_PRUNED
            # Another thread may have compiled it while this one waited.
            return serving(self._variants, absent) or self._add(absent if has_room else None)

    def _add(self, absent: Tangents | None) -> BackwardVariant:
        aot_graph, masked = self._aot_graph, None
        if absent is None:
            masked = MaskedBackward(aot_graph.module)
            aot_graph = replace(aot_graph, module=masked.module)
        elif absent:
            aot_graph = replace(aot_graph, module=pruned(aot_graph.module, absent))
        function = self._compile_aot_graph(aot_graph)
        if self._store:
            self._store.put(absent, BackwardVariant(function, masked))
        return self._variants.setdefault(absent, BackwardVariant(self._wrap(aot_graph, function), masked))

    def _run_uncompiled(self, inputs: list[Any], absent: Tangents) -> Sequence[Any]:
        module = self._aot_graph.module
        self._refusals.announce(Unrepresentable(LOCK_IS_HELD, first_line(module.graph)))
        graph = pruned(module, absent) if absent else module
        with untracked():
            return graph(*inputs)
