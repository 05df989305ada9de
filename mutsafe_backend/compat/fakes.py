"""The fake tensors in `node.meta["val"]`: their storages, their symbols, and running operators on them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental import symbolic_shapes
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import Max

from .autograd import without_autocast
from .tensor_state import copy_lazy_bits

__all__ = [
    "FakeTensorMode",
    "GuardNeeded",
    "adopt_unbacked_symbols",
    "as_fake",
    "equal_unless_empty",
    "fake_execution",
    "fake_mode_of",
    "guards_allowed",
    "is_strided",
    "new_unbacked_bindings",
    "on_new_storage",
    "on_storage",
    "values_of",
]

# Raised on a question about sizes that may not be settled by a guard, or that no guard could settle.
GuardNeeded = symbolic_shapes.GuardOnDataDependentSymNode


def values_of(nodes: Any) -> Any:
    """A tree of nodes, with each replaced by its fake value."""
    return map_arg(nodes, lambda node: node.meta.get("val"))


def fake_mode_of(graph: Graph) -> FakeTensorMode:
    values = (value for node in graph.nodes for value in tree_leaves(node.meta.get("val")))
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None) or FakeTensorMode()


def as_fake(mode: FakeTensorMode, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if isinstance(tensor, FakeTensor) else mode.from_tensor(tensor, static_shapes=True)


@contextlib.contextmanager
def fake_execution(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators on fake tensors as a traced graph does: below autograd and autocast."""
    with mode, enable_python_dispatcher(), torch.no_grad(), without_autocast():
        yield


def is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def equal_unless_empty(first_stride: Any, second_stride: Any) -> bool:
    """Whether two strides are equal but for `Max(1, size)`, which torch writes in some strides and not in others."""

    def unclamped(stride: Any) -> Any:
        if not isinstance(stride, torch.SymInt):
            return stride
        return stride.node.expr.replace(Max, lambda *operands: Max(*(each for each in operands if each != 1))).expand()

    return bool(unclamped(first_stride) == unclamped(second_stride))


def on_storage(tensor: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
    """A new fake tensor like `tensor`, in the storage of `owner`. It has no known value, even if they had."""
    assert isinstance(tensor, FakeTensor)
    mode = tensor.fake_mode
    storage, layout = owner.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with torch._C._DisableTorchDispatch(), in_kernel_invocation_manager(mode), unguarded:
        meta = torch.empty(0, dtype=tensor.dtype, device="meta").set_(storage, *layout)
        copy_lazy_bits(meta, tensor)
    return FakeTensor(mode, meta, tensor.device)


def on_new_storage(tensor: torch.Tensor) -> torch.Tensor:
    assert isinstance(tensor, FakeTensor)
    with tensor.fake_mode:
        return on_storage(tensor, torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8))


@contextlib.contextmanager
def guards_allowed(mode: FakeTensorMode, allowed: bool) -> Iterator[None]:
    """Raise GuardNeeded in place of adding a shape guard that is not allowed, or that comes too late to be checked."""
    shape_env = mode.shape_env
    if shape_env is None or (allowed and not shape_env.frozen) or "_check_frozen" in vars(shape_env):
        yield
        return

    def refuse(condition: Any, value: Any) -> None:
        if not shape_env._suppress_guards_tls():
            raise GuardNeeded(condition, f"it depends on whether {condition}")

    # Every supported version calls this just before it records a guard or specialises a symbol.
    vars(shape_env)["_check_frozen"] = refuse
    try:
        yield
    finally:
        del vars(shape_env)["_check_frozen"]


def new_unbacked_bindings(mode: FakeTensorMode, value: Any) -> dict[Any, Any] | None:
    """The data-dependent symbols that computing `value` has just made, and where in it they are found."""
    bindings = symbolic_shapes.compute_unbacked_bindings(mode.shape_env, value)
    if bindings:
        mode.epoch += 1  # Otherwise the same call would reuse these symbols, without binding them.
    return bindings


def adopt_unbacked_symbols(mode: FakeTensorMode, original: Node, value: Any, pieces: list[Node]) -> None:
    """Make the pieces that now compute `value` bind the symbols by which the rest of the graph knows its sizes."""
    symbolic_shapes.rebind_unbacked(mode.shape_env, original, value)
    for piece in pieces:
        if bindings := piece.meta.get("unbacked_bindings"):
            piece.meta["unbacked_bindings"] = symbolic_shapes.resolve_unbacked_bindings(mode.shape_env, bindings)
