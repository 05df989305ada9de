"""Turns inputs that share a storage into views, made inside the graph, of one input that covers them all."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...compat.tensor_state import autograd_base, inner_tensors, is_wrapper, only_forwards_gradients, storage_key
from ...footprint import Footprint
from ..capture.record import Effects
from ..refusals import Unrepresentable
from .overlap import Overlap


@dataclass(frozen=True)
class SyntheticBase:
    """One input that covers several: the autograd base of those with gradients, or a flat stretch of their storage."""

    members: tuple[int, ...]
    offsets: tuple[int, ...]  # In elements, from the start of the base.
    differentiable: tuple[int, ...]
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    is_leaf: bool

    def tensor(self, arguments: Sequence[Any]) -> Tensor:
        if self.differentiable:
            return autograd_base(arguments[self.differentiable[0]])
        first = arguments[self.members[0]]
        return first.detach().as_strided(self.sizes, self.strides, first.storage_offset() - self.offsets[0])

    def add_views(self, graph: Graph, base: Node, arguments: Sequence[Any]) -> dict[int, Node]:
        """Add the views of `base` that replace the members, and return them by input position."""
        views, example = {}, self.tensor(arguments)
        for position, offset in zip(self.members, self.offsets):
            member, source = arguments[position], base
            if self.differentiable and position not in self.differentiable:
                source = graph.call_method("detach", (source,))
            if member.dtype != example.dtype:
                source = graph.call_method("view", (source, member.dtype))
            if (offset, member.shape, member.stride()) != (0, self.sizes, self.strides):
                source = graph.call_function(torch.as_strided, (source, tuple(member.shape), member.stride(), offset))
            views[position] = source
        return views


def plan_synthetic_bases(
    arguments: Sequence[Any], overlaps: Sequence[Overlap], effects: Effects
) -> tuple[SyntheticBase, ...]:
    """A synthetic base for each storage in which inputs overlap."""
    sharing = defaultdict(list)
    for position, argument in enumerate(arguments):
        for tensor in inner_tensors(argument):
            sharing[storage_key(tensor)].append(position)
    groups = {}
    for written, other in overlaps:
        members = sharing[storage_key(arguments[written])]
        if other not in members or any(is_wrapper(arguments[position]) for position in members):
            reason = "it writes to inputs that overlap without being plain views of one storage"
            raise Unrepresentable(reason, effects.written[written])
        groups[tuple(members)] = effects.written[written]
    return tuple(_synthetic_base(arguments, members, effects, line) for members, line in sorted(groups.items()))


def _synthetic_base(arguments: Sequence[Any], members: tuple[int, ...], effects: Effects, line: str) -> SyntheticBase:
    tensors = [arguments[position] for position in members]
    width = tensors[0].itemsize
    if any(tensor.itemsize != width or tensor.is_conj() or tensor.is_neg() for tensor in tensors):
        raise Unrepresentable("it writes to overlapping inputs whose elements differ in size or encoding", line)
    footprints = [Footprint.of(tensor) for tensor in tensors]
    addressed = any(position in effects.addressed for position in members)
    carriers = [
        n for n in members if n in effects.copied_back or (effects.differentiates and arguments[n].requires_grad)
    ]
    if carriers:
        base = autograd_base(arguments[carriers[0]])
        differentiable = tuple(position for position in members if autograd_base(arguments[position]) is base)
        if not (
            set(carriers) <= set(differentiable)
            and all(only_forwards_gradients(arguments[position]) for position in differentiable)
            and all(map(Footprint.of(base).contains, footprints))
            and not (addressed and base.storage_offset())
        ):
            raise Unrepresentable("it writes to overlapping inputs whose gradients do not go to one base", line)
        start, fields = base.storage_offset(), (differentiable, tuple(base.shape), base.stride(), base.is_leaf)
    else:
        start, end = 0, tensors[0].untyped_storage().nbytes()
        if not addressed:
            start, end = min(each.start for each in footprints), max(each.start + each.length for each in footprints)
        start, fields = start // width, ((), ((end - start) // width,), (1,), True)
    return SyntheticBase(members, tuple(tensor.storage_offset() - start for tensor in tensors), *fields)
