"""What the lowering needs to know about a node's future before it gets there."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..compat.fakes import is_strided, values_of
from ..compat.higher_order import (
    OPERATOR_WRAPPERS,
    triton_kernel_functional,
)
from ..compat.schemas import STORAGE_READERS
from ..compat.tensor_state import storage_key
from .table import RULES, aten, is_view, tensors_in

VIEW_SCATTERS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
_WRAPPERS = (*OPERATOR_WRAPPERS, triton_kernel_functional)
# These start from a copy of an argument's whole storage, so their results lie where that argument does.
COPYING_STORAGE = (*VIEW_SCATTERS, *_WRAPPERS, aten.copy.default)
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.convolution, aten.convolution_backward)
_RULES_THAT_CALL = tuple(packet.default for packet in (*_PRODUCTS, aten._scaled_dot_product_flash_attention_for_cpu))


def written_back_nodes(graph: Graph) -> set[Node]:
    """The nodes whose results seem to end up in a base or an input. A wrong guess costs a copy, nothing more."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target in VIEW_SCATTERS or node.target is aten.copy_.default:
            found.add(node.args[1])
        if node in found:
            if node.target in _WRAPPERS:
                found.update(node.all_input_nodes)
            elif node.target is aten.copy.default:
                found.add(node.args[1])
            elif is_view(node) or node.target in (operator.getitem, aten.clone.default):
                found.add(node.args[0])
    return found


def read_by_kernels(graph: Graph) -> set[Node]:
    """The nodes whose results seem to be read by kernels alone. A wrong guess costs a pass over memory."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if all(
            u in found if is_view(u) else u.target in RULES and u.target not in _RULES_THAT_CALL for u in node.users
        ):
            found.add(node)
    return found


def observed_storages(graph: Graph) -> set[Hashable]:
    """The storages in which somebody may look at more than a tensor's own elements."""
    readers = [
        node.args[0] for target in STORAGE_READERS for node in graph.find_nodes(op="call_function", target=target)
    ]
    tensors = tensors_in(values_of([readers, graph.output_node().args]))
    observed: set[Hashable] = {storage_key(tensor) for tensor in tensors if is_strided(tensor)}
    for node in reversed(graph.nodes):
        results = tensors_in(values_of(node)) if node.op == "call_function" and not is_view(node) else ()
        seen = [result for result in results if is_strided(result) and storage_key(result) in observed]
        # A new tensor with an offset has inherited that, as from the pure form of `_foreach_copy_`.
        if node.target in COPYING_STORAGE or not all(statically_known_true(x.storage_offset() == 0) for x in seen):
            sources = tensors_in(values_of(node.all_input_nodes if node.target in _WRAPPERS else node.args[:1]))
            observed.update(storage_key(each) for each in sources if any(_is_same(each.shape, x.shape) for x in seen))
    return observed


def _is_same(shape: torch.Size, other: torch.Size) -> bool:
    return len(shape) == len(other) and statically_known_true(sym_eq(tuple(shape), tuple(other)))
