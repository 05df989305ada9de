"""Tells min-cut which operators fuse and which may be recomputed. Torch's own lists expect a decomposed graph."""

import operator
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...compat import schemas
from ...compat.min_cut import fusible_in_torch, recomputable_in_torch, traced_in_backward
from ...compat.operators import Operator
from ..decompose.stock import STOCK


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    has_source = bool(node.all_input_nodes)  # Backward may take `_conj` of a Python number.
    return has_source and isinstance(node.target, Operator) and schemas.is_view(node.target)


@dataclass(frozen=True)
class Recomputation:
    """Extends torch's lists by the views, the stock decompositions, and the lowering table's `fusible` operators."""

    fusible: Container[Any]

    def is_fusible(self, node: Node) -> bool:
        return fusible_in_torch(node) or self._is_fused(node)

    def is_recomputable(self, node: Node) -> bool:
        # Saving its input takes as much room as saving its result, and backward would take every exponential twice.
        if node.target is torch.ops.aten._log_softmax.default:
            return False
        if isinstance(node.meta.get("val"), tuple | list) and not is_view(node) and self._is_stored_for_backward(node):
            return False
        return recomputable_in_torch(node) or self._is_fused(node)

    def _is_fused(self, node: Node) -> bool:
        return is_view(node) or node.target in self.fusible or node.target in STOCK

    def _is_stored_for_backward(self, node: Node) -> bool:
        """Whether a library call of backward reads a result of `node`. Torch checks that only for single results."""
        return any(
            self._is_stored_for_backward(user)
            if user.target is operator.getitem or is_view(user)
            else traced_in_backward(user) and not self.is_fusible(user)
            for user in node.users
        )
