"""Stage 3: cut the joint graph so that no write which eager allows can spoil a gradient.

Min-cut may save for backward any value that it likes, inputs and results included, which the forward or its
caller can then overwrite. So backward gets such a tensor itself only if eager's backward saves it too, and
otherwise a copy. The solver prices a saved tensor by its size, which is just what the copy costs.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ...compat.min_cut import is_checkpointed, is_tangent, min_cut, must_save, traced_in_backward, wrapped_function
from ...compat.tensor_state import StorageKey, hint_of, storage_key
from ...footprint import Footprint
from ..capture.mutation_analysis import MutationAnalysis
from ..new_nodes import add_call, add_layout_of, after_inputs
from ..passes.channels_last import prefer_channels_last
from ..passes.common_subexpressions import merge_common_subexpressions
from ..passes.mutation_check import is_update_of
from ..passes.rng_ordering import may_use_rng, pin_rng_operators
from ..refusals import Unrepresentable
from ..source import first_line
from .recomputation import Recomputation, is_view
from .rematerialization import expose_rematerialization, restore_forward
from .repairs import restore_rng_values, with_mandatory_saves
from .second_order import hides_its_operands, keep_for_factorizations

aten = torch.ops.aten
ShowPass = Callable[[str, Graph], None]  # Gets the name and the result of a pass.


def partition(
    joint: GraphModule,
    joint_inputs: Any,
    analysis: MutationAnalysis,
    recomputation: Recomputation,
    show: ShowPass,
    *,
    private: Collection[int],
    num_fwd_outputs: int,
    static_lifetime_input_indices: Sequence[int] | None = None,
) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward graph. The `private` inputs live on anyway, and nobody can write them."""
    graph = joint.graph
    if name := wrapped_function():
        raise Unrepresentable(f"other code has wrapped `{name}` of torch's partitioner", first_line(graph))
    graph.eliminate_dead_code()
    primals = [node for node in graph.find_nodes(op="placeholder") if not is_tangent(node)]
    parameters = set(static_lifetime_input_indices or ())
    updated_in_backward = _updated(graph, in_backward=True)
    updated_in_forward = _updated(graph, in_backward=False)
    for primal in primals:
        if primal in updated_in_forward and primal in updated_in_backward:
            _read_from_snapshot(primal)

    keep_for_factorizations(graph)
    saved_by_eager = _read_by_backward(graph)
    # Copying a write back bumps a version counter after the forward, and views of one base share theirs.
    may_be_bumped = any(storage.copied_back for storage in analysis.inputs)
    # The gradient of a jagged tensor needs that tensor's own offsets, whose identity stands for its size.
    outputs: Any = graph.output_node().args[0]
    handed_on = set(primals).intersection(outputs[num_fwd_outputs:]) - updated_in_forward
    uncopied = (
        updated_in_backward
        | handed_on
        | {primals[n] for n in private}
        | {
            primal
            for n, primal in enumerate(primals)
            if _storage(primal) in saved_by_eager
            and primal not in updated_in_forward
            and (n in parameters or not may_be_bumped)
        }
    )

    show("traced", graph)
    for rewrite in (merge_common_subexpressions, prefer_channels_last, expose_rematerialization):
        rewrite(graph)
        show(rewrite.__name__, graph)
    for node in graph.nodes:
        # A memory budget lets min-cut repeat any call, but it replays the generator only for a checkpoint.
        if may_use_rng(node) and not is_checkpointed(node) and not traced_in_backward(node):
            must_save(node)
    forward, backward = min_cut(
        joint,
        joint_inputs,
        num_fwd_outputs=num_fwd_outputs,
        free_inputs=[n for n, primal in enumerate(primals) if n in {*parameters, *private} and primal in uncopied],
        keep_order=pin_rng_operators(graph),
        is_view=is_view,
        is_fusible=recomputation.is_fusible,
        is_recomputable=recomputation.is_recomputable,
        is_unsavable=hides_its_operands,
        amend_saved=with_mandatory_saves,
    )
    restore_rng_values(forward, backward)
    restore_forward(forward.graph)
    _save_copies(forward, num_fwd_outputs, {primal.name for primal in uncopied}, saved_by_eager, analysis)
    return forward, backward


def private_residuals(forward: GraphModule, num_results: int, private: Collection[int]) -> list[int]:
    """The positions among backward's inputs of the saved tensors that are neither results nor someone else's inputs."""
    outputs: Any = forward.graph.output_node().args[0]
    inputs = [node for n, node in enumerate(forward.graph.find_nodes(op="placeholder")) if n not in private]
    shared = {_storage(node) for node in (*inputs, *outputs[:num_results]) if isinstance(node, Node)}
    saved = sorted(outputs[num_results:], key=lambda node: _storage(node) is not None)  # Backward takes sizes first.
    return [n for n, node in enumerate(saved) if _storage(node) not in {None, *shared}]


def _updated(graph: Graph, *, in_backward: bool) -> set[Node]:
    """The inputs that one of the two passes updates."""
    return {
        placeholder
        for placeholder in graph.find_nodes(op="placeholder")
        for user in placeholder.users
        if is_update_of(placeholder, user) and traced_in_backward(user) == in_backward
    }


def _read_from_snapshot(primal: Node) -> None:
    """Have the readers of an input that both passes update read a saved copy of its value from before forward."""
    graph = primal.graph
    readers = [user for user in primal.users if not is_update_of(primal, user) and user.op != "output"]
    with after_inputs(graph):
        snapshot = add_call(graph, aten.copy.default, primal, primal)
    must_save(snapshot)
    for reader in readers:
        reader.replace_input_with(primal, snapshot)


def _read_by_backward(graph: Graph) -> set[StorageKey | None]:
    """The storages that eager saves, which are those that the traced backward reads and a checkpoint takes in."""
    backward: set[Node] = set()
    read = set()
    for node in graph.nodes:
        if node.op == "output":
            break
        if is_tangent(node) or traced_in_backward(node) or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
        if (node in backward or is_checkpointed(node)) and _reads_elements(node):
            read |= {_storage(operand) for operand in node.all_input_nodes}
    return read


def _reads_elements(node: Node) -> bool:
    is_size = isinstance(node.meta.get("val"), torch.SymInt) and node.target is not aten._local_scalar_dense.default
    return not is_size and not is_view(node)


def _save_copies(
    forward: GraphModule,
    num_results: int,
    uncopied_inputs: Collection[str],
    saved_by_eager: Collection[StorageKey | None],
    analysis: MutationAnalysis,
) -> None:
    """Replace each saved tensor that someone else can reach by a copy, unless a write to it would raise as in eager."""
    graph, output = forward.graph, forward.graph.output_node()
    outputs: Any = output.args[0]
    results, saved = outputs[:num_results], outputs[num_results:]
    inputs = {_storage(node) for node in graph.find_nodes(op="placeholder")}
    returned = {_storage(node) for node in results if isinstance(node, Node)}
    read_outside = {storage.traced_as for storage in analysis.inputs if storage.read_outside}
    unversioned = {storage.traced_as for storage in analysis.inputs if storage.unversioned}

    def safe(node: Node) -> Node:
        key = _storage(node)
        if node.name in uncopied_inputs and key in unversioned:
            with graph.inserting_before(output):
                return add_call(graph, aten.alias.default, node)  # Forward's views get new version counters.
        if key is None or node.name in uncopied_inputs or (key not in inputs and key not in returned):
            return node
        # Only the very tensor that the caller gets has the version counter that a write would bump.
        if key not in inputs and key in saved_by_eager and node in results:
            return node
        first_update = next((each for each in node.users if is_update_of(node, each)), output)
        with graph.inserting_before(first_update):
            return _copy_of(node, whole_storage=key in read_outside)

    output.args = ((*results, *map_arg(saved, safe)),)
    forward.recompile()


def _copy_of(node: Node, *, whole_storage: bool) -> Node:
    """Add a copy of a saved tensor, with the strides that backward was traced for."""
    graph, value = node.graph, node.meta["val"]
    if Footprint.of(value).is_dense() and not whole_storage:
        return add_call(graph, aten.clone.default, node)
    sizes, strides = add_layout_of(node)
    if whole_storage:
        length = hint_of(value.untyped_storage().nbytes()) // value.itemsize
        span = add_call(graph, aten.as_strided.default, node, [length], [1], 0)
        offset = add_call(graph, aten.sym_storage_offset.default, node)
    else:
        length, offset = 1, 0
        for size, stride in zip(sizes, strides):
            reach = add_call(graph, operator.mul, add_call(graph, operator.sub, size, 1), stride)
            length = add_call(graph, operator.add, length, reach)
        has_elements = add_call(graph, torch.sym_min, add_call(graph, aten.sym_numel.default, node), 1)
        span = add_call(
            graph, aten.as_strided.default, node, [add_call(graph, operator.mul, length, has_elements)], [1]
        )
    return add_call(graph, aten.as_strided.default, add_call(graph, aten.clone.default, span), sizes, strides, offset)


def _storage(node: Node) -> StorageKey | None:
    return storage_key(node.meta.get("val"))
