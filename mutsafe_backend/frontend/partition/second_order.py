"""Keeps the cut sufficient for a second derivative, which starts from what forward has saved."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...compat.min_cut import traced_in_backward
from ..passes.rng_ordering import anchor_in_backward, may_use_rng
from .recomputation import is_view

aten = torch.ops.aten

# The gradient of eigenvalues or singular values reads only the vectors. This is the values' place among the results.
_SPECTRAL = {aten._linalg_svd.default: 1, aten._linalg_eigh.default: 0, aten.linalg_eig.default: 0}
# Their gradients read the LU factors of the first operand, but under `create_graph=True` that operand itself.
_FACTORIZING = (aten._linalg_det.default, aten._linalg_slogdet.default, aten._linalg_solve_ex.default)


def hides_its_operands(node: Node) -> bool:
    """Whether the node is a float from a formula of backward, which must not be saved in place of its operands.

    A second derivative could not get `a` back from `a / b / b`. It has no use for what a mask was made of.
    """
    value = node.meta.get("val")
    is_float = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    is_conversion = node.target is aten.clone.default and node.kwargs.get("memory_format") is torch.channels_last
    return is_float and traced_in_backward(node) and not is_conversion and not may_use_rng(node)


def keep_for_factorizations(joint: Graph) -> None:
    """Hand backward what eager saves for a factorization, although only a second derivative reads it."""
    for call in list(joint.nodes):
        if (call.target in _SPECTRAL or call.target in _FACTORIZING) and not traced_in_backward(call):
            items = {user.args[1]: user for user in call.users if user.target is operator.getitem}
            needed = items.get(_SPECTRAL[call.target]) if call.target in _SPECTRAL else call.all_input_nodes[0]
            if needed and any(map(_is_read_by_backward, items.values())):
                anchor_in_backward(needed)


def _is_read_by_backward(node: Node) -> bool:
    return any(traced_in_backward(user) or (is_view(user) and _is_read_by_backward(user)) for user in node.users)
