"""The wrappers that run around each call of a compiled AOT graph."""

from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ...compat.tensor_state import StorageKey, bump_versions, storage_key, untracked
from ...footprint import Footprint
from ...runtime.picker import picker
from ..aot_graph import AOTGraph, BoxedFunction
from ..passes.mutation_check import updated_inputs
from ..refusals import Refusals, Unrepresentable
from ..source import source_line
from .overlap import OverlapGuard


def hide_from_autograd(
    aot_graph: AOTGraph, function: BoxedFunction, versioned: Container[StorageKey | None]
) -> BoxedFunction:
    """Wrap a graph so that autograd sees only what eager shows it. `versioned` is what eager's backward writes."""
    updated = updated_inputs(aot_graph.module)
    if must_be_untracked(aot_graph):
        function = run_untracked(function)
    if aot_graph.kind == "backward" and updated:
        examples = aot_graph.examples
        function = _guarded(function, examples, updated, [n for n in updated if storage_key(examples[n]) in versioned])
    return function


def must_be_untracked(aot_graph: AOTGraph) -> bool:
    return aot_graph.kind == "forward" or bool(updated_inputs(aot_graph.module))


def dense_tangents(aot_graph: AOTGraph) -> dict[int, Node]:
    """The gradients that a backward graph was traced to find in memory, by position."""
    return {n: node for n, node in aot_graph.tangents.items() if storage_key(node.meta.get("val"))}


def lacks_memory(gradient: Tensor | None) -> bool:
    return gradient is not None and not storage_key(gradient)  # An effect's token is None.


def unless_batched(aot_graph: AOTGraph, function: BoxedFunction, refusals: Refusals) -> BoxedFunction:
    """Run backward uncompiled when its gradients have no memory for a kernel to read, as under `is_grads_batched`."""
    tangents = dense_tangents(aot_graph)

    def call(inputs: list[Any]) -> Sequence[Any]:
        for n, node in tangents.items():
            if lacks_memory(inputs[n]):
                line = source_line(next(iter(node.users), node))
                refusals.announce(Unrepresentable("its backward pass gets batched or sparse gradients", line))
                return aot_graph.module(*inputs)
        return function(inputs)

    return call if tangents else function


def run_untracked(function: BoxedFunction) -> BoxedFunction:
    """Run `function` unseen by autograd, which would bump versions and forbid writes to results made as views."""

    def call(inputs: list[Any]) -> Sequence[Any]:
        with untracked():
            return function(inputs)

    return call


def _guarded(
    function: BoxedFunction, examples: Sequence[Any], updated: frozenset[int], versioned: Sequence[int]
) -> BoxedFunction:
    """Copy any input of backward that overlaps a written one, since autograd may pass one gradient for two results."""
    check, pick_versioned = OverlapGuard(examples, updated), picker(versioned)

    def call(inputs: list[Any]) -> Sequence[Any]:
        bump_versions(pick_versioned(inputs))
        if check.can_fail:
            for written, other in check.overlaps(inputs):
                if other not in updated or other > written:
                    inputs[other] = _copy_with_strides(inputs[other])
        return function(inputs)

    return call


def _copy_with_strides(tensor: Tensor) -> Tensor:
    length = Footprint.of(tensor).length // tensor.itemsize
    return tensor.as_strided((length,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
