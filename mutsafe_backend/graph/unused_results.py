"""A backward pass that leaves out the results to which no gradient is sent.

Eager never differentiates those. AOTAutograd sends them zeros, which costs time, gives zeros where eager gives
None, and gives NaN where a derivative is infinite. So a hook notes which gradients are absent, and each such
pattern gets a backward half of its own.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ..compat import aot
from ..compat.calls import call_name
from ..compat.min_cut import is_tangent
from .half import BoxedFunction, Half
from .mutations import updated_inputs
from .new_nodes import add_call

_ABSENT = "mutsafe: absent gradients"


def noting_absent_gradients(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    def call(*arguments: Any) -> Sequence[Any]:
        results = function(*arguments)
        if node := aot.backward_node(results, arguments):
            node.register_prehook(_note_absent)
        return results

    return call


def _note_absent(gradients: Sequence[Tensor | None]) -> None:
    if not torch.compiler.is_compiling():  # Compiled autograd takes over the whole graph.
        aot.notes_of_running_node()[_ABSENT] = [gradient is None for gradient in gradients]


def for_each_pattern(half: Half, slots: Sequence[int], compile_half: Callable[[Half], BoxedFunction]) -> BoxedFunction:
    """`slots` says which of the autograd node's gradients each tangent is."""
    tangents = half.tangents
    if len(slots) < 2 or len(tangents) != len(slots) or updated_inputs(half.module):
        return compile_half(half)
    as_now = aot.compiling_later()

    @functools.cache
    def variant(unused: frozenset[int]) -> BoxedFunction:
        with as_now():
            return compile_half(replace(half, module=_without(half.module, unused)) if unused else half)

    def call(inputs: list[Any]) -> Sequence[Any]:
        is_absent = aot.notes_of_running_node().get(_ABSENT)
        return variant(frozenset(n for n, slot in zip(tangents, slots) if is_absent and is_absent[slot]))(inputs)

    return call


def _without(backward: GraphModule, unused: Collection[int]) -> GraphModule:
    """What follows from absent gradients alone is absent too. Where it meets a present one, it counts as zero."""
    module = aot.editable_copy(backward)
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    absent = {placeholders[n] for n in unused}
    present = set(filter(is_tangent, placeholders)) - absent
    for node in list(graph.nodes):
        missing = [operand for operand in node.all_input_nodes if operand in absent]
        if node.op == "output":
            node.args = map_arg(node.args, lambda each: None if each in absent else each)
        elif not _passes_gradients_on(node):
            continue
        elif not present.isdisjoint(node.all_input_nodes):
            present.add(node)
            with graph.inserting_before(node):
                for operand in missing:
                    node.replace_input_with(operand, add_call(graph, torch.ops.aten.zeros_like.default, operand))
        elif missing:
            absent.add(node)
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _passes_gradients_on(node: Node) -> bool:
    name = call_name(node)
    takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
    return isinstance(node.meta.get("val"), Tensor | tuple | list) and not takes_only_a_shape
