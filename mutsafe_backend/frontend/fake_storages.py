"""Keeps the fake storages in `meta["val"]` truthful, because later stages learn from them what aliases what."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from ..compat.fakes import is_strided, on_new_storage, on_storage, values_of
from ..compat.pure_trace import tree_leaves, tree_map
from ..compat.tensor_state import storage_key
from ..quirks import Remedy, find, returns_new_tensors


def follow_replaced_inputs(copy: Node, original: Node, replacements: Mapping[Node, Any]) -> None:
    """Move the fake value of a copied view to the storage of whatever has replaced its source."""
    owners = {}
    for source in original.all_input_nodes:
        before, after = source.meta.get("val"), values_of(replacements[source])
        if after is not before:
            pairs = zip(tree_leaves(before), tree_leaves(after))
            owners.update({storage_key(traced): owner for traced, owner in pairs if is_strided(traced)})

    def follow(value: Any) -> Any:
        owner = owners.get(storage_key(value)) if is_strided(value) else None
        return value if owner is None else on_storage(value, owner)

    if owners and "val" in copy.meta:
        copy.meta["val"] = tree_map(follow, copy.meta["val"])


def correct_aliasing(node: Node) -> None:
    """Turn an unsafe view into the safe one, and give any result that cannot be an alias a storage of its own."""
    traced = node.meta.get("val")
    if quirk := find(Remedy.SAFE_VIEW, node.target):
        source = node.all_input_nodes[0].meta["val"]
        node.target = quirk.fix(node.target)
        node.meta["val"] = tree_map(lambda piece: on_storage(piece, source), traced)
    elif returns_new_tensors(node.target):
        # Fake kernels are often decompositions, and take their short cuts: `channel_shuffle(x, 1)` is `x`.
        arguments = {storage_key(value) for value in values_of(node.all_input_nodes) if is_strided(value)}

        def is_argument(value: Any) -> bool:
            return is_strided(value) and storage_key(value) in arguments

        if any(map(is_argument, traced if isinstance(traced, list | tuple) else [traced])):
            node.meta["val"] = tree_map(lambda value: on_new_storage(value) if is_argument(value) else value, traced)
