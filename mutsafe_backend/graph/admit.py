"""Stage 1: compile only what AOTAutograd models faithfully, and check each call for the aliasing that was assumed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from ..compat.aot import editable_copy, plain_function
from ..compat.tensors import FakeTensor, bump_versions, hint_of, storage_key
from ..errors import UnsupportedError, warn
from .ledger import Unrepresentable
from .results import Rebuild, split_off_views
from .separation import Overlap, SeparationCheck, picker
from .trace import CompileGraph, Traced
from .variants import Variants, place_of


def admit(
    graph: GraphModule, inputs: Sequence[Any], compile_graph: CompileGraph, *, strict: bool
) -> Callable[..., Any]:
    uncompiled = _Uncompiled(graph, strict)
    module = editable_copy(graph)
    rebuild = split_off_views(module)
    try:
        traced = compile_graph(module, inputs)
    except Unrepresentable as refusal:
        return uncompiled.because(refusal)
    if traced.effects.written or traced.effects.addressed or traced.effects.versioned:
        return _guarded(traced, Variants(module, traced, compile_graph), rebuild, uncompiled)
    function = traced.function
    return function if rebuild is None else lambda *arguments: rebuild(arguments, function(*arguments))


class _Uncompiled:
    """Dynamo's graph as it came, which does what eager does."""

    def __init__(self, graph: GraphModule, strict: bool) -> None:
        self._graph, self._strict = graph, strict
        self._warned: set[str] = set()

    def because(self, refusal: Unrepresentable) -> Callable[..., Any]:
        if self._strict:
            raise UnsupportedError(f"under `strict`, a graph may not run uncompiled: {refusal.description}") from None
        if refusal.description not in self._warned:
            self._warned.add(refusal.description)
            warn(f"a graph runs uncompiled because {refusal.description}")
        return plain_function(self._graph)


def _guarded(
    traced: Traced, variants: Variants, rebuild: Rebuild | None, uncompiled: _Uncompiled
) -> Callable[..., Any]:
    effects = traced.effects
    check = SeparationCheck(traced.examples, effects.written)
    must_check, versioned = check.can_fail, picker(effects.versioned)
    places = _Places(traced)

    def call(*arguments: Any) -> Any:
        function = traced.function
        overlaps = check.overlaps(arguments) if must_check else ()
        if effects.addressed:
            overlaps = [*overlaps, *places.exposed_to_writes(arguments)]
        if overlaps or (effects.addressed and places.have_moved(arguments)):
            variant = variants.variant_for(arguments, overlaps)
            if isinstance(variant, Unrepresentable):
                return uncompiled.because(variant)(*arguments)
            function = variant
        # Before the call, so that what it saves for backward is saved at the new versions.
        bump_versions(versioned(arguments))
        results = function(*arguments)
        return results if rebuild is None else rebuild(arguments, results)

    return call


class _Places:
    """What the trace assumed about inputs whose storage the graph addresses directly."""

    def __init__(self, traced: Traced) -> None:
        self._effects = traced.effects
        self._traced = {position: place_of(traced.examples[position]) for position in traced.effects.addressed}

    def have_moved(self, arguments: Sequence[Any]) -> bool:
        for position, (traced_offset, traced_size) in self._traced.items():
            if type(arguments[position]) is FakeTensor:
                continue
            offset, size = place_of(arguments[position])
            # A symbolic offset is one of the graph's inputs.
            if isinstance(traced_offset, int) and offset != traced_offset:
                return True
            if position in self._effects.read_outside and size < hint_of(traced_size):
                return True
        return False

    def exposed_to_writes(self, arguments: Sequence[Any]) -> list[Overlap]:
        """An input that is read outside its own elements counts as overlapping all of its storage."""
        return [
            (written, read)
            for read in self._effects.read_outside
            for written in self._effects.written
            if storage_key(arguments[written]) == storage_key(arguments[read])
        ]
