"""Moves cases, which are made and screened on the CPU, to another device."""

from dataclasses import replace

import torch
from torch.utils._pytree import tree_map

from .program import observe


def moved(case, device):
    """The CPU has refused the bad indices, which a GPU would not survive."""
    args, kwargs = _move((case.sample.args, case.sample.kwargs), device)
    return replace(case, sample=replace(case.sample, args=args, kwargs=kwargs))


def obstacle(case, *, has_values):
    """The outcome of a moved case that cannot be compared, and its detail, or None."""
    try:
        observe([case], (lambda program: program) if has_values else _without_waiting)
    except Exception as error:
        return "needs values" if "synchronizing CUDA operation" in str(error) else "refused", str(error)[:200]
    return None


def _without_waiting(program):
    """An operator that waits for the GPU, as one with a mask does, acts on the values that it reads there."""

    def run(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return program(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return run


def _move(tree, device):
    """Tensors keep their layouts, their surroundings, and the memory that they share with each other."""
    storages = {}

    def move(leaf):
        if isinstance(leaf, str | torch.device) and str(leaf) == "cpu":
            return device
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.layout != torch.strided or leaf.is_conj() or leaf.is_neg():
            return leaf.detach().to(device).requires_grad_(leaf.requires_grad)
        storage = leaf.untyped_storage()
        storage = storages.setdefault(storage._cdata, storage.to(device=torch.device(device)))
        tensor = torch.empty(0, dtype=leaf.dtype, device=device)
        return tensor.set_(storage, leaf.storage_offset(), leaf.shape, leaf.stride()).requires_grad_(leaf.requires_grad)

    return tree_map(move, tree)
