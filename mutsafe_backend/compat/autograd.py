"""Autograd's private state during a backward pass: its engine, AOTAutograd's node, and batched and dual tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.nn import attention

without_autocast = torch._C._DisableAutocast
SavedTensor = torch._C._autograd.SavedTensor

_make_saved_tensor = getattr(torch._C._autograd, "_make_saved_tensor", None)  # Torch 2.11 has none.
# Gives the innermost pair of functions that pack and unpack what autograd saves, or None.
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)


def saved_without_elements(tensor: Tensor) -> Any:
    """A `SavedTensor` that unpacks to an empty tensor with this one's history, or None if there can be none."""
    if _make_saved_tensor is None or saved_tensor_hooks():
        return None
    saved = _make_saved_tensor(tensor, False)
    saved.register_hooks(type, _no_elements)
    return saved


def _no_elements(_: type) -> Tensor:
    return torch.empty(0, device="cpu")


def unboxed(function: type, gradients: Sequence[Any]) -> list[Any]:
    """The gradients that an autograd function's `backward` was given, which newer torch passes in one list."""
    return list(gradients[0] if getattr(function, "boxed_grads_call", False) else gradients)


def saved_values(node: Any) -> list[Any]:
    """What AOTAutograd's node has saved, in the order of the backward graph's inputs."""
    return [*node.symints, *node.saved_tensors, *node._tensors_no_vc_check, *node.opaque_objects]


def running_node_name() -> str:
    """The name of the autograd node whose backward is running, or nothing."""
    node: Any = torch._C._current_autograd_node()
    return "" if node is None else node.name()


def is_needed(node: Any) -> bool:
    """Whether the running backward pass uses a gradient that is sent to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Torch declines to answer for a leaf whose gradient `autograd.grad` returns.
        return True


def autocast_types() -> dict[str, torch.dtype]:
    """The type that autocast gives, for each kind of device on which it is enabled."""
    devices = filter(torch.is_autocast_enabled, torch._C._autocast_supported_devices())
    return {device: torch.get_autocast_dtype(device) for device in devices}


def ambient_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Capture the settings that decide which operators a program is traced as, to enter them again later."""
    casts = autocast_types()
    is_cached, kernels = torch.is_autocast_cache_enabled(), attention._cur_sdpa_kernel_backends()
    default_dtype = torch.get_default_dtype()

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in casts.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=is_cached))
            if kernels != attention._cur_sdpa_kernel_backends():
                stack.enter_context(attention.sdpa_kernel(kernels))
            if default_dtype != torch.get_default_dtype():
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(default_dtype)
            yield

    return entered


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and forward_ad.unpack_dual(tensor).tangent is not None


def is_in_func_transform() -> bool:
    return _functorch.peek_interpreter_stack() is not None


def may_be_transformed() -> bool:
    """Whether a gradient may be dual, or be wrapped by a transform of `torch.func`."""
    return is_in_dual_level() or is_in_func_transform()


def is_legacy_batched(value: Any) -> bool:
    """Whether a value is batched by the old `vmap` behind `is_grads_batched`."""
    return isinstance(value, Tensor) and _functorch.is_legacy_batchedtensor(value)


@dataclass(frozen=True)
class Batch:
    """Tensors with one `vmap`'s dimension made their first, the context to work on those in, and the way back."""

    tensors: Sequence[Tensor]
    unwrapped: Callable[[], contextlib.AbstractContextManager[Any]]
    wrap: Callable[[Tensor], Tensor]


def outermost_batch(tensors: Sequence[Tensor]) -> Batch | None:
    """The batch of the `vmap` that was entered last, unless another transform has been entered since."""
    for batched in filter(is_legacy_batched, tensors):
        # Autograd's threads do not inherit the level. It is 1 unless the calls are nested.
        level = max(torch._C._vmapmode_increment_nesting() - 1, 1)
        torch._C._vmapmode_decrement_nesting()
        size = len(torch._remove_batch_dim(batched, level, 1, 0))
        rows = [torch._remove_batch_dim(each, level, size, 0) for each in tensors]
        if not any(map(is_legacy_batched, rows)):
            return Batch(rows, contextlib.nullcontext, partial(torch._add_batch_dim, batch_dim=0, level=level))
    if not is_in_func_transform():
        return None
    vmap: Any = retrieve_current_functorch_interpreter()
    if vmap.key() != _functorch.TransformType.Vmap:
        return None
    rows = [_functorch._remove_batch_dim(each, vmap.level(), vmap.batch_size(), 0) for each in tensors]
    return Batch(rows, vmap.lower, lambda tensor: _functorch._add_batch_dim(tensor, 0, vmap.level()))
