"""Compiles a graph again, during a call whose inputs do not lie in memory as was assumed.

Dynamo can take no more guards by now, so a variant is traced with static shapes and serves one arrangement.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from ...compat.aot import editable_copy, fake_of, forget_sources, on_own_storage
from ...compat.compile_lock import WouldDeadlock, compiling_during_a_call
from ...compat.tensor_state import autograd_base, inner_tensors
from ...footprint import Footprint
from ..capture.record import Effects
from ..capture.trace import CompileGraph
from ..new_nodes import after_inputs, replace_argument
from ..refusals import LOCK_IS_HELD, Refusals, Unrepresentable
from .overlap import Overlap
from .synthetic_base import SyntheticBase, plan_synthetic_bases

MOST_VARIANTS = 16

Variant = Callable[..., Sequence[Any]] | Unrepresentable


class Variants:
    def __init__(self, module: GraphModule, effects: Effects, compile_graph: CompileGraph, refusals: Refusals) -> None:
        self._module, self._effects, self._compile_graph, self._refusals = module, effects, compile_graph, refusals
        self._known: dict[Hashable, Variant] = {}

    def variant_for(self, arguments: Sequence[Any], overlaps: Sequence[Overlap]) -> Variant:
        """The variant that is compiled for this arrangement of the inputs, or the reason why there can be none."""
        effects = self._effects
        try:
            bases = plan_synthetic_bases(arguments, overlaps, effects)
        except Unrepresentable as refusal:
            return refusal
        offsets = tuple(arguments[position].storage_offset() for position in effects.addressed)
        room = tuple(arguments[position].untyped_storage().nbytes() for position in effects.read_outside)
        for position, size in zip(effects.read_outside, room):
            # A trace takes the size of a view's storage from its base, and would not see that it has been resized.
            if not Footprint.of(autograd_base(arguments[position])).ends_within(size):
                return Unrepresentable(
                    "as_strided addresses a storage that has shrunk", effects.addressed.get(position)
                )
        key = (bases, offsets, room, tuple(map(_static_part, arguments)))
        if key not in self._known:
            line = effects.written[overlaps[0][0]] if overlaps else next(iter(effects.addressed.values()))
            if len(self._known) >= MOST_VARIANTS:
                return Unrepresentable(f"its inputs have lain in memory in more than {MOST_VARIANTS} ways", line)
            try:
                self._known[key] = self._compile(arguments, bases, line)
            except Unrepresentable as refusal:
                self._known[key] = refusal.without_frames()
            except WouldDeadlock:
                return Unrepresentable(LOCK_IS_HELD, line)
        return self._known[key]

    def _compile(
        self, arguments: Sequence[Any], bases: Sequence[SyntheticBase], line: str
    ) -> Callable[..., Sequence[Any]]:
        if any(node.meta.get("unbacked_bindings") for node in self._module.graph.nodes):
            raise Unrepresentable("its inputs overlap or have moved, and it takes numbers out of tensors", line)
        replaced = {position for base in bases for position in base.members}
        kept = [
            n for n, argument in enumerate(arguments) if n not in replaced and not isinstance(argument, int | float)
        ]
        module = _specialised(self._module, arguments, bases, set(kept))
        with compiling_during_a_call():
            # The graph counts its offsets from the start of each synthetic base, wherever that lies.
            fakes = [on_own_storage(fake_of(base.tensor(arguments)), keep_place=False) for base in bases]
            function = self._compile_graph(module, [*fakes, *(arguments[n] for n in kept)], self._refusals).function

        def call(*arguments: Any) -> Sequence[Any]:
            return function(*(base.tensor(arguments) for base in bases), *(arguments[n] for n in kept))

        return call


def _static_part(argument: Any) -> Hashable:
    if isinstance(argument, int | float):
        return argument
    return tuple((tensor.shape, tensor.stride()) for tensor in inner_tensors(argument))


def _specialised(
    module: GraphModule, arguments: Sequence[Any], bases: Sequence[SyntheticBase], kept: Collection[int]
) -> GraphModule:
    """A graph that takes the synthetic bases and then the kept inputs, and has the numbers of this call built in."""
    module = editable_copy(module)
    forget_sources(module)
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_before(placeholders[0]):
        base_nodes = [graph.placeholder(f"synthetic_base_{n}") for n in range(len(bases))]
    replacements: dict[Node, Any] = {node: arguments[n] for n, node in enumerate(placeholders) if n not in kept}
    with after_inputs(graph):
        for base, node in zip(bases, base_nodes):
            replacements |= {placeholders[n]: view for n, view in base.add_views(graph, node, arguments).items()}
    for placeholder, replacement in replacements.items():
        for user in list(placeholder.users):
            replace_argument(user, placeholder, replacement)
        graph.erase_node(placeholder)
    return module
