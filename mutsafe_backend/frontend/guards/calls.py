"""The function that Dynamo calls: an admitted graph, behind the checks of what its trace assumed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from ...compat.aot import plain_function
from ...compat.tensor_state import bump_versions, storage_key
from ...runtime.picker import picker
from ..capture.admit import Admitted
from ..capture.fake_kernel_check import with_fake_kernel_check
from ..capture.record import Effects
from ..capture.returned_views import Rebuild
from ..capture.trace import CompileGraph
from ..derivatives import transforms
from ..refusals import Refusals, Unrepresentable
from .overlap import Overlap, OverlapGuard
from .variants import Variant, Variants


def guarded(
    graph: GraphModule, admitted: Admitted | Unrepresentable, compile_graph: CompileGraph, refusals: Refusals
) -> Callable[..., Any]:
    def uncompiled(refusal: Unrepresentable) -> Callable[..., Any]:
        """Announce the refusal, and return Dynamo's graph as it came, which does what eager does."""
        refusals.announce(refusal)
        return plain_function(graph)

    if isinstance(admitted, Unrepresentable):
        return uncompiled(admitted)
    effects = admitted.traced.effects
    function = _rebuilding(admitted.traced.function, admitted.rebuild)
    if effects.written or effects.addressed or effects.versioned:
        function = _checking_memory(admitted, Variants(admitted.module, effects, compile_graph, refusals), uncompiled)
    if not (effects.written or effects.has_ordered_calls):
        function = with_fake_kernel_check(function, graph, uncompiled)
    return transforms.unless_dual(function, graph, uncompiled)


def _rebuilding(function: Callable[..., Sequence[Any]], rebuild: Rebuild | None) -> Callable[..., Any]:
    return function if rebuild is None else lambda *arguments: rebuild(arguments, function(*arguments))


def _checking_memory(
    admitted: Admitted, variants: Variants, uncompiled: Callable[[Unrepresentable], Callable[..., Any]]
) -> Callable[..., Any]:
    traced, rebuild, effects = admitted.traced, admitted.rebuild, admitted.traced.effects
    overlap_guard = OverlapGuard(traced.examples, effects.written)
    may_overlap, is_addressed, versioned = overlap_guard.can_fail, bool(effects.addressed), picker(effects.versioned)

    def call(*arguments: Any) -> Any:
        function: Variant = traced.function
        overlaps = overlap_guard.overlaps(arguments) if may_overlap else ()
        if is_addressed:
            overlaps = [*overlaps, *_written_in_surroundings(arguments, effects)]
        if overlaps or (is_addressed and _has_moved(arguments, effects)):
            function = variants.variant_for(arguments, overlaps)
        if isinstance(function, Unrepresentable):
            return uncompiled(function)(*arguments)
        # Before the call, so that what it saves for backward is saved at the new versions.
        bump_versions(versioned(arguments))
        results = function(*arguments)
        return results if rebuild is None else rebuild(arguments, results)

    return call


def _has_moved(arguments: Sequence[Any], effects: Effects) -> bool:
    """Whether an input whose storage the graph addresses has another offset, or a storage of another size."""
    return any(arguments[n].storage_offset() != offset for n, offset in effects.offsets.items()) or any(
        arguments[n].untyped_storage().nbytes() != size for n, size in effects.room.items()
    )


def _written_in_surroundings(arguments: Sequence[Any], effects: Effects) -> list[Overlap]:
    """The written inputs on the storage of an input that the graph reads outside its own elements."""
    return [
        (written, read)
        for read in effects.room
        for written in effects.written
        if storage_key(arguments[written]) == storage_key(arguments[read])
    ]
