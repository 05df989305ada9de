"""Compiles a graph again, during a call whose inputs do not lie in memory as was assumed.

Inputs that share a storage become views, made inside the graph, of one input that spans them all. Dynamo can
take no more guards by now, so a variant is traced with static shapes and serves one exact arrangement.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ..compat.aot import compiling_during_a_call, editable_copy, fake_of, forget_sources, on_own_storage
from ..compat.tensors import inner_tensors, is_wrapper, storage_key
from .footprint import Footprint
from .ledger import Unrepresentable
from .separation import Overlap
from .trace import CompileGraph, Traced

MOST_VARIANTS = 16

Variant = Callable[..., Sequence[Any]] | Unrepresentable


@dataclass(frozen=True)
class _Span:
    """A stretch of one storage, and where in it each member starts. Both count in elements."""

    members: tuple[int, ...]
    offsets: tuple[int, ...]
    length: int

    def cut_from(self, arguments: Sequence[Any]) -> Tensor:
        first = arguments[self.members[0]]
        return first.detach().as_strided((self.length,), (1,), first.storage_offset() - self.offsets[0])


class Variants:
    def __init__(self, module: GraphModule, traced: Traced, compile_graph: CompileGraph) -> None:
        self._module, self._traced, self._compile_graph = module, traced, compile_graph
        self._known: dict[Hashable, Variant] = {}

    def variant_for(self, arguments: Sequence[Any], overlaps: Sequence[Overlap]) -> Variant:
        """A function for this call, or the reason why it can have none."""
        effects = self._traced.effects
        line = effects.written[overlaps[0][0]] if overlaps else next(iter(effects.addressed.values()))
        try:
            spans = tuple(self._span(arguments, group, line) for group in _sharing_storage(arguments, overlaps, line))
        except Unrepresentable as refusal:
            return refusal
        places = tuple(place_of(arguments[position]) for position in effects.addressed)
        key = (spans, places, tuple(map(_static_part, arguments)))
        if key not in self._known:
            if len(self._known) >= MOST_VARIANTS:
                return Unrepresentable(f"its inputs have lain in memory in more than {MOST_VARIANTS} ways", line)
            try:
                self._known[key] = self._compile(arguments, spans, line)
            except Unrepresentable as refusal:
                self._known[key] = Unrepresentable(refusal.reason, refusal.line)  # Without the frames of the trace.
        return self._known[key]

    def _span(self, arguments: Sequence[Any], members: tuple[int, ...], line: str) -> _Span:
        tensors, effects = [arguments[position] for position in members], self._traced.effects
        if any(n in effects.copied_back or (effects.differentiates and arguments[n].requires_grad) for n in members):
            raise Unrepresentable("it writes to overlapping inputs, and gradients flow through one of them", line)
        width = tensors[0].itemsize
        if any(tensor.itemsize != width or tensor.is_conj() or tensor.is_neg() for tensor in tensors):
            raise Unrepresentable("it writes to overlapping inputs whose elements differ in size or encoding", line)
        if any(position in effects.addressed for position in members):
            start, end = 0, tensors[0].untyped_storage().nbytes()
        else:
            footprints = [Footprint.of(tensor) for tensor in tensors]
            start, end = min(each.start for each in footprints), max(each.start + each.length for each in footprints)
        offsets = tuple(tensor.storage_offset() - start // width for tensor in tensors)
        return _Span(members, offsets, (end - start) // width)

    def _compile(self, arguments: Sequence[Any], spans: Sequence[_Span], line: str) -> Callable[..., Sequence[Any]]:
        if any(node.meta.get("unbacked_bindings") for node in self._module.graph.nodes):
            raise Unrepresentable("its inputs overlap or have moved, and it takes numbers out of tensors", line)
        merged = {position for span in spans for position in span.members}
        kept = [n for n, argument in enumerate(arguments) if n not in merged and not isinstance(argument, int | float)]

        def inputs_of(arguments: Sequence[Any]) -> list[Any]:
            return [span.cut_from(arguments) for span in spans] + [arguments[position] for position in kept]

        module = _specialised(self._module, arguments, spans, set(kept))
        with compiling_during_a_call():
            examples = inputs_of(arguments)
            # The graph counts its offsets from the start of each span, wherever that lies.
            examples[: len(spans)] = [
                on_own_storage(fake_of(each), keep_place=False) for each in examples[: len(spans)]
            ]
            function = self._compile_graph(module, examples).function
        return lambda *arguments: function(*inputs_of(arguments))


def place_of(tensor: Tensor) -> tuple[int, int]:
    """What `as_strided` can tell about a tensor's surroundings."""
    return tensor.storage_offset(), tensor.untyped_storage().nbytes()


def _sharing_storage(arguments: Sequence[Any], overlaps: Sequence[Overlap], line: str) -> list[tuple[int, ...]]:
    """The positions of the inputs on each storage in which there is an overlap."""
    for pair in overlaps:
        first, second = (arguments[position] for position in pair)
        if is_wrapper(first) or is_wrapper(second) or storage_key(first) != storage_key(second):
            raise Unrepresentable("it writes to inputs that overlap without being views of one storage", line)
    members = defaultdict(list)
    for position, argument in enumerate(arguments):
        for tensor in inner_tensors(argument):
            members[storage_key(tensor)].append(position)
    groups = sorted({tuple(members[storage_key(arguments[written])]) for written, _ in overlaps})
    if any(is_wrapper(arguments[position]) for group in groups for position in group):
        raise Unrepresentable("it writes to overlapping inputs whose storage a tensor subclass shares", line)
    return groups


def _static_part(argument: Any) -> Hashable:
    if isinstance(argument, int | float):
        return argument
    return tuple((tensor.shape, tensor.stride()) for tensor in inner_tensors(argument))


def _specialised(
    module: GraphModule, arguments: Sequence[Any], spans: Sequence[_Span], kept: Collection[int]
) -> GraphModule:
    """A graph that takes the spans and then the kept inputs, and has the numbers of this call built in."""
    module = editable_copy(module)
    forget_sources(module)
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_before(placeholders[0]):
        whole = [graph.placeholder(f"span_{n}") for n in range(len(spans))]
    replacements: dict[Node, Any] = {node: arguments[n] for n, node in enumerate(placeholders) if n not in kept}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for span, base in zip(spans, whole):
            for position, offset in zip(span.members, span.offsets):
                member, typed = arguments[position], base
                if member.dtype != arguments[span.members[0]].dtype:
                    typed = graph.call_method("view", (base, member.dtype))
                view = graph.call_function(torch.as_strided, (typed, tuple(member.shape), member.stride(), offset))
                replacements[placeholders[position]] = view
    for placeholder in replacements:
        for user in list(placeholder.users):
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: replacements.get(node, node))
        graph.erase_node(placeholder)
    return module
