"""Copies of tensors that keep their strides, offsets, aliasing and place in autograd."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from ...compat.inspection import rewrapped, with_type_and_bits_of
from ...compat.tensor_state import StorageKey, autograd_base, inner_tensors, is_wrapper, lazy_bits, storage_key
from ...compat.tensors import is_zero_placeholder
from ...footprint import neighbourhoods


def has_memory(item: Any) -> bool:
    """Whether `item` is a tensor with elements of its own, at addresses that its strides give."""
    is_dense = storage_key(item) is not None and not (is_wrapper(item) or item.is_nested or item.is_quantized)
    if not is_dense or item.numel() == 0 or is_zero_placeholder(item):
        return False
    return item.untyped_storage().device.type != "meta"


def gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def whole_storage(tensor: Tensor) -> Tensor:
    """A flat tensor over the whole storage of `tensor`, which autograd does not track."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


class Copies:
    """Copies each tensor once. The copies of `tensors` share memory exactly where the originals do."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._storages = _copy_storages(inner for inner in inner_tensors(list(tensors)) if has_memory(inner))
        self._made: dict[int, tuple[Tensor, Tensor]] = {}  # Holding the original keeps its id from being reused.
        self._leaves: dict[int, Tensor] = {}

    def of(self, tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            return self._made.setdefault(id(tensor), (tensor, _uninitialized_like(tensor)))[1]
        if id(tensor) not in self._made:
            with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
                copy = self._view(tensor) if _is_view(tensor) else self._root(tensor)
            vars(copy).update({name: value for name, value in vars(tensor).items() if name not in vars(copy)})
            self._made[id(tensor)] = tensor, copy
            if (gradient := gradient_of(tensor)) is not None:
                copy.grad = self.of(gradient)
        return self._made[id(tensor)][1]

    def autograd_leaf(self, tensor: Tensor) -> Tensor | None:
        """The leaf at which the gradient of the copy of `tensor` arrives."""
        is_own = id(tensor) in self._leaves or not _is_view(tensor)
        return self._leaves.get(id(tensor if is_own else autograd_base(tensor)))

    def _view(self, tensor: Tensor) -> Tensor:
        copy = self.of(autograd_base(tensor)).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if tensor.requires_grad and not copy.requires_grad:
            self._leaves[id(tensor)] = copy.requires_grad_()
        return copy

    def _root(self, tensor: Tensor) -> Tensor:
        if is_wrapper(tensor):
            copy = rewrapped(tensor, lambda inner: self.of(inner).detach() if isinstance(inner, Tensor) else inner)
        elif has_memory(tensor):
            storage = self._storages.get(storage_key(tensor)) or tensor.untyped_storage().clone()
            copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            copy = with_type_and_bits_of(
                tensor, copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            )
        else:
            copy = tensor.detach().clone()
            copy = torch.nn.Parameter(copy, False) if type(tensor) is torch.nn.Parameter else copy
        if not tensor.requires_grad:
            return copy
        self._leaves[id(tensor)] = copy.requires_grad_()
        return copy if tensor.is_leaf else _Computed.apply(copy)


class _Computed(torch.autograd.Function):
    """Gives a leaf's memory an autograd history, so that the result may be written in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _uninitialized_like(lazy: Any) -> Tensor:
    return type(lazy)(lazy.requires_grad, lazy.device, lazy.dtype)


def _is_view(tensor: Tensor) -> bool:
    """Whether `tensor` is a view that `as_strided` on its base can rebuild, with the same place in autograd."""
    base = autograd_base(tensor)
    return (
        base is not tensor
        and has_memory(tensor)
        and storage_key(tensor) == storage_key(base)
        and type(tensor) is Tensor
        and (tensor.dtype, lazy_bits(tensor)) == (base.dtype, lazy_bits(base))
        and not (tensor.is_leaf and base.requires_grad)
    )


def _copy_storages(tensors: Iterable[Tensor]) -> dict[StorageKey | None, UntypedStorage]:
    """Copies the tensors' storages. Those that overlap, as from `torch.from_numpy`, are cut from one new block."""
    storages = {storage_key(tensor): tensor.untyped_storage() for tensor in tensors}
    cut: dict[StorageKey | None, UntypedStorage] = {}
    for device in {storage.device for storage in storages.values()}:
        keys, local = zip(*(item for item in storages.items() if item[1].device == device))
        for group in neighbourhoods([each.data_ptr() for each in local], [each.nbytes() for each in local]):
            cut |= zip((keys[n] for n in group), _copy_block([local[n] for n in group]))
    return {key: cut[key] if key in cut else storage.clone() for key, storage in storages.items()}


def _copy_block(storages: list[UntypedStorage]) -> list[UntypedStorage]:
    start = storages[0].data_ptr() // 64 * 64  # Each keeps its alignment.
    spans = [slice(each.data_ptr() - start, each.data_ptr() - start + each.nbytes()) for each in storages]
    block = UntypedStorage(max(span.stop for span in spans), device=storages[0].device)
    return [block[span].copy_(storage) for span, storage in zip(spans, storages)]
