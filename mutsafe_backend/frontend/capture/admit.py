"""Stage 1: compile only what AOTAutograd models faithfully, and check each call for the aliasing that was assumed."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.fx import GraphModule, Node

from ...compat.aot import editable_copy, plain_function
from ...compat.calls import call_name, nested_nodes
from ...compat.dynamo import guard_empty_hooks, is_on_another_stream, run_frame_in_python, synchronises
from ...compat.tensor_state import bump_versions, hint_of, storage_key
from ...quirks import Remedy, entries, find
from ..derivatives import transforms
from ..derivatives.autograd_functions import free_backward_bodies
from ..derivatives.hidden_paths import refusal_if_target_is_hidden
from ..guards.overlap import Overlap, OverlapGuard, picker
from ..guards.variants import Variant, Variants
from ..refusals import Refusals, Unrepresentable
from ..source import source_line
from .fake_kernel_check import with_fake_kernel_check
from .returned_views import Rebuild, split_off_views
from .torch_limits import refusal_if_torch_fails
from .trace import CompileGraph, Traced

# A frame must be compiled again if a module gains one of these. By default Dynamo drops the guards that would notice.
_HOOKS = ("._forward_pre_hooks", "._forward_hooks", "._backward_pre_hooks", "._backward_hooks")


def admit(
    graph: GraphModule, inputs: Sequence[Any], compile_graph: CompileGraph, refusals: Refusals
) -> Callable[..., Any]:
    def uncompiled(refusal: Unrepresentable) -> Callable[..., Any]:
        """Announce the refusal, and return Dynamo's graph as it came, which does what eager does."""
        refusals.announce(refusal)
        return plain_function(graph)

    def in_python(refusal: Unrepresentable) -> NoReturn:
        """Announce the refusal, and have Dynamo run the user's own function, since even its graph is wrong."""
        refusals.announce(refusal)
        run_frame_in_python(refusal.description)

    guard_empty_hooks(_HOOKS)
    free_backward_bodies(graph)
    if switched := _first(graph, is_on_another_stream):
        in_python(Unrepresentable("it switches streams", source_line(switched)))
    if refused := _refusal_by_quirk(graph, Remedy.RUN_IN_PYTHON) or transforms.refusal_in_python(graph):
        in_python(refused)
    module, calls = editable_copy(graph), set(map(call_name, nested_nodes(graph)))
    for quirk in entries(Remedy.REWRITE_GRAPH):
        if any(map(quirk.covers, calls)):
            quirk.fix(module)
    if refused := _refusal_by_quirk(module, Remedy.REFUSE_CALL) or refusal_if_target_is_hidden(graph):
        return uncompiled(refused)
    rebuild = split_off_views(module)
    try:
        traced = compile_graph(module, inputs, refusals)
    except Unrepresentable as refusal:
        return uncompiled(refusal)
    except Exception as error:
        if limit := refusal_if_torch_fails(error, graph, inputs):
            return uncompiled(limit)
        raise
    if traced.effects.written and (wait := _first(graph, synchronises)):
        # Updates of inputs come last in a pure graph, and so after the event that was to cover them.
        return uncompiled(Unrepresentable("it writes an input and synchronises a stream", source_line(wait)))
    function = _rebuilding(traced.function, rebuild)
    if traced.effects.written or traced.effects.addressed or traced.effects.versioned:
        function = _guarded(traced, Variants(module, traced.effects, compile_graph, refusals), rebuild, uncompiled)
    if not (traced.effects.written or traced.effects.has_ordered_calls):
        function = with_fake_kernel_check(function, graph, uncompiled)
    return transforms.unless_dual(function, graph, uncompiled)


def _rebuilding(function: Callable[..., Sequence[Any]], rebuild: Rebuild | None) -> Callable[..., Any]:
    return function if rebuild is None else lambda *arguments: rebuild(arguments, function(*arguments))


def _first(module: GraphModule, test: Callable[[Node], bool]) -> Node | None:
    return next(filter(test, nested_nodes(module)), None)


def _refusal_by_quirk(module: GraphModule, remedy: Remedy) -> Unrepresentable | None:
    for node in nested_nodes(module):
        if (quirk := find(remedy, call_name(node))) and (reason := quirk.fix(node)):
            return Unrepresentable(reason, source_line(node))
    return None


def _guarded(
    traced: Traced,
    variants: Variants,
    rebuild: Rebuild | None,
    uncompiled: Callable[[Unrepresentable], Callable[..., Any]],
) -> Callable[..., Any]:
    effects = traced.effects
    overlap_guard = OverlapGuard(traced.examples, effects.written)
    placement = _PlacementGuard(traced) if effects.addressed else None
    may_overlap, versioned = overlap_guard.can_fail, picker(effects.versioned)

    def call(*arguments: Any) -> Any:
        function: Variant = traced.function
        overlaps = overlap_guard.overlaps(arguments) if may_overlap else ()
        if placement is not None:
            overlaps = [*overlaps, *placement.overlaps(arguments)]
        if overlaps or (placement is not None and placement.has_changed(arguments)):
            function = variants.variant_for(arguments, overlaps)
        if isinstance(function, Unrepresentable):
            return uncompiled(function)(*arguments)
        # Before the call, so that what it saves for backward is saved at the new versions.
        bump_versions(versioned(arguments))
        results = function(*arguments)
        return results if rebuild is None else rebuild(arguments, results)

    return call


class _PlacementGuard:
    """Checks the storage offsets and sizes that the trace assumed for inputs whose storage the graph addresses."""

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
        """The written inputs on the storage of an input that the graph reads outside its own elements."""
        return [
            (written, read)
            for read in self._room
            for written in self._written
            if storage_key(arguments[written]) == storage_key(arguments[read])
        ]
