"""Stage 1: compile only what AOTAutograd models faithfully, and check each call for the aliasing that was assumed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from ..compat.aot import editable_copy, plain_function, skip_disabled_dropout
from ..compat.tensor_state import bump_versions, hint_of, storage_key
from ..errors import UnsupportedError, warn
from .ledger import Unrepresentable
from .results import Rebuild, split_off_views
from .separation import Overlap, SeparationCheck, picker
from .trace import CompileGraph, Traced
from .variants import Variant, Variants

# Told the reason and the source line, once for each reason why the graph runs uncompiled.
OnRefusal = Callable[[str, str], None]


def admit(
    graph: GraphModule, inputs: Sequence[Any], compile_graph: CompileGraph, *, strict: bool, on_refusal: OnRefusal
) -> Callable[..., Any]:
    uncompiled = _Uncompiled(graph, strict, on_refusal)
    module = editable_copy(graph)
    skip_disabled_dropout(module)
    rebuild = split_off_views(module)
    try:
        traced = compile_graph(module, inputs)
    except Unrepresentable as refusal:
        return uncompiled.because(refusal)
    if traced.effects.written or traced.effects.addressed or traced.effects.versioned:
        return _guarded(traced, Variants(module, traced.effects, compile_graph), rebuild, uncompiled)
    function = traced.function
    return function if rebuild is None else lambda *arguments: rebuild(arguments, function(*arguments))


class _Uncompiled:
    """Dynamo's graph as it came, which does what eager does."""

    def __init__(self, graph: GraphModule, strict: bool, on_refusal: OnRefusal) -> None:
        self._graph, self._strict, self._on_refusal = graph, strict, on_refusal
        self._warned: set[str] = set()

    def because(self, refusal: Unrepresentable) -> Callable[..., Any]:
        if self._strict:
            raise UnsupportedError(f"under `strict`, a graph may not run uncompiled: {refusal.description}") from None
        if refusal.description not in self._warned:
            self._warned.add(refusal.description)
            self._on_refusal(refusal.reason, refusal.line)
            warn(f"a graph runs uncompiled because {refusal.description}")
        return plain_function(self._graph)


def _guarded(
    traced: Traced, variants: Variants, rebuild: Rebuild | None, uncompiled: _Uncompiled
) -> Callable[..., Any]:
    effects = traced.effects
    separation = SeparationCheck(traced.examples, effects.written)
    placement = _PlacementCheck(traced) if effects.addressed else None
    may_overlap, versioned = separation.can_fail, picker(effects.versioned)

    def call(*arguments: Any) -> Any:
        function: Variant = traced.function
        overlaps = separation.overlaps(arguments) if may_overlap else ()
        if placement is not None:
            overlaps = [*overlaps, *placement.overlaps(arguments)]
        if overlaps or (placement is not None and placement.has_changed(arguments)):
            function = variants.variant_for(arguments, overlaps)
        if isinstance(function, Unrepresentable):
            return uncompiled.because(function)(*arguments)
        # Before the call, so that what it saves for backward is saved at the new versions.
        bump_versions(versioned(arguments))
        results = function(*arguments)
        return results if rebuild is None else rebuild(arguments, results)

    return call


class _PlacementCheck:
    """What the trace assumed about the inputs whose storage the graph addresses directly."""

    def __init__(self, traced: Traced) -> None:
        effects, examples = traced.effects, traced.examples
        offsets = {position: examples[position].storage_offset() for position in effects.addressed}
        # A symbolic offset is one of the graph's inputs.
        self._offsets = {position: offset for position, offset in offsets.items() if isinstance(offset, int)}
        self._room = {n: hint_of(examples[n].untyped_storage().nbytes()) for n in effects.read_outside}
        self._written = effects.written

    def has_changed(self, arguments: Sequence[Any]) -> bool:
        return any(arguments[n].storage_offset() != offset for n, offset in self._offsets.items()) or any(
            arguments[n].untyped_storage().nbytes() != size for n, size in self._room.items()
        )

    def overlaps(self, arguments: Sequence[Any]) -> list[Overlap]:
        """An input that is read outside its own elements counts as overlapping all of its storage."""
        return [
            (written, read)
            for read in self._room
            for written in self._written
            if storage_key(arguments[written]) == storage_key(arguments[read])
        ]
