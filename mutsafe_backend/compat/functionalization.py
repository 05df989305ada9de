"""The tensors and the dispatch mode with which AOTAutograd takes the writes out of a program."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, can_auto_functionalize
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._subclasses.fake_tensor import FakeTensor, disable_fake_tensor_cache
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.traceback import get_current_meta
from torch.utils import _python_dispatch

from .operators import Operator

__all__ = ["FunctionalTensor", "triton_kernel_wrapper_mutation"]

# A write through one of these views is lost, misplaced or refused on its way back to the base.
_VIEWS_WITHOUT_INVERSE = ("as_strided", "expand", "unfold", "_reshape_alias")
_LIBRARY = torch.library.Library("mutsafe", "FRAGMENT")


class Interposer(_python_dispatch.TorchDispatchMode):
    """Sees each operator after autograd has recorded it and before it is made functional."""

    supports_higher_order_operators = True

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FunctionalTensor and kind is not FakeTensor for kind in types):
            return NotImplemented  # The subclass comes back with operators on its inner tensors.
        kwargs = kwargs or {}
        if in_backward():
            # The mark is lost inside the backward of a custom autograd function.
            get_current_meta().setdefault("partitioner_tag", "is_backward")
        if _hides_aliasing(operator):
            with self.installed():
                return operator.decompose(*args, **kwargs)
        return self.dispatch(operator, args, kwargs)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # Not `with self`, which sets flags that other threads read.
        _python_dispatch._push_mode(self)
        try:
            yield
        finally:
            _python_dispatch._pop_mode()

    def suspended(self) -> contextlib.AbstractContextManager[Any]:
        on_top = _python_dispatch._get_current_dispatch_mode() is self
        return _python_dispatch._pop_mode_temporarily() if on_top else contextlib.nullcontext()


@functools.cache
def _hides_aliasing(operator: Any) -> bool:
    """A composite that may view or write. Autograd expands these, but inference mode skips autograd."""
    return (
        isinstance(operator, Operator)
        and (is_view(operator) or operator._schema.is_mutable or torch.Tag.maybe_aliasing_or_mutating in operator.tags)
        and _has_kernel(operator, "CompositeImplicitAutograd")
    )


@functools.cache
def is_view(operator: Operator) -> bool:
    return any(result.alias_info and not result.alias_info.is_write for result in operator._schema.returns)


@functools.cache
def written_parameters(operator: Operator) -> tuple[str, ...]:
    return tuple(each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)


def by_name(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call, defaults included."""
    return {
        parameter.name: args[n] if n < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for n, parameter in enumerate(operator._schema.arguments)
    }


def has_own_rule(operator: Operator) -> bool:
    """Whether functionalization has a sound rule for the operator itself. Any other is treated as a custom one."""
    is_known = operator.namespace in ("aten", "prim", "prims") or _has_kernel(operator, "Functionalize")
    return is_known and not _updates_lists(operator)


def _updates_lists(operator: Operator) -> bool:
    """True of ATen's fused optimizers and its unscaling. Their rules copy every list, and fail on an empty one."""
    return len(written_parameters(operator)) > 1 and _writes_a_list(operator, as_out=False)


@functools.cache
def _writes_a_list(operator: Operator, *, as_out: bool) -> bool:
    return operator.namespace == "aten" and any(
        isinstance(each.type, torch.ListType) and each.kwarg_only == as_out
        for each in operator._schema.arguments
        if each.name in written_parameters(operator)
    )


def runs_on_copies(operator: Operator) -> bool:
    """Whether an operator that writes, and has no rule of its own, can be made pure by handing it copies."""
    return _updates_lists(operator) or can_auto_functionalize(operator)


def returns_argument(operator: Operator) -> bool:
    return any(result.alias_info for result in operator._schema.returns)


def is_foreach(operator: Operator) -> bool:
    return operator.name().startswith("aten::_foreach_")


@functools.cache
def kernel_bumps_versions(operator: Operator) -> bool:
    """Whether the real kernel writes by calling in-place operators. The fake one does not, and so bumps nothing."""
    prefix = operator.name().replace("::", "/") + "/"
    in_python = (kernel.startswith(prefix) and not kernel.endswith("/Meta") for kernel in torch.library._impls)
    return (
        is_foreach(operator) or _writes_a_list(operator, as_out=True) or (not has_own_rule(operator) and any(in_python))
    )


def _has_kernel(operator: Operator, key: str) -> bool:
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def value_of(tensor: Any) -> Tensor:
    """The immutable value that a functional tensor holds at present."""
    return tensor.from_functional()


def holding(value: Tensor) -> Tensor:
    """A new functional tensor that aliases nothing. It adds no node to the graph."""
    return FunctionalTensor.to_functional(value)


def assign(tensor: Any, value: Tensor) -> None:
    """Make `value` the contents of a functional tensor, and so update all of its aliases."""
    tensor.replace_(value)
    tensor.commit_update()
    tensor.sync()


def is_base(tensor: Any) -> bool:
    return tensor.is_base_tensor()


def writes_reach_base(tensor: Any) -> bool:
    """Whether functionalization can undo each of the views that led to this tensor."""
    views = torch._C._functionalization.get_view_meta_sequence(tensor.elem)
    return not any(type(view).__name__.startswith(_VIEWS_WITHOUT_INVERSE) for view in views)


def count_writes(tensor: Any) -> int:
    return torch._functionalize_mutation_counter(tensor.elem)


def hide_writes(tensor: Any) -> None:
    """Have AOTAutograd keep the writes so far inside the graph, and leave the version counter to us."""
    for _ in range(count_writes(tensor)):
        tensor.mark_mutation_hidden_from_autograd()


def keeping_offsets() -> contextlib.AbstractContextManager[None]:
    """A new fake tensor that comes from the cache of fake results has lost its storage offset."""
    mode = detect_fake_mode()
    assert mode is not None
    return disable_fake_tensor_cache(mode)


def call_on_copies(
    operator: Operator,
    arguments: Mapping[str, Any],
    placed: Sequence[str],
    bases: Sequence[Tensor],
    base_of: Callable[[Tensor], int],
) -> tuple[Any, Sequence[Tensor]]:
    """A custom operator's results and the new values of `bases`, as one pure call.

    The tensors in the arguments named in `placed` become views of the copies of their bases.
    """
    keywords = {name: value for name, value in arguments.items() if name not in placed}

    def place(prefix: str, tensor: Tensor | None) -> None:
        index = keywords[f"{prefix}_base_index"] = None if tensor is None else base_of(tensor)
        if tensor is not None and index is not None and tensor is not bases[index]:
            keywords[f"{prefix}_size"], keywords[f"{prefix}_stride"] = tensor.shape, tensor.stride()
            keywords[f"{prefix}_storage_offset"] = tensor.storage_offset()

    for parameter in operator._schema.arguments:
        name, value = parameter.name, arguments[parameter.name]
        if name in placed and torch._library.utils.is_tensorlist_like_type(parameter.type):
            keywords[f"_{name}_length"] = None if value is None else len(value)
            for n, tensor in enumerate(value or ()):
                place(f"_{name}_{n}", tensor)
        elif name in placed:
            place(f"_{name}", value)
    callee = _declaring_writes(operator, tuple(name for name in placed if name not in written_parameters(operator)))
    outputs: Any = auto_functionalized_v2(callee, **keywords, _all_bases=list(bases))
    results = outputs[: -len(bases)]
    return results[0] if len(results) == 1 else tuple(results), outputs[-len(bases) :]


@functools.cache
def _declaring_writes(operator: Operator, names: tuple[str, ...]) -> Operator:
    """A custom operator whose schema calls these arguments written too, since only such arguments can share a copy."""
    if not names and can_auto_functionalize(operator):
        return operator
    signature = "(" + str(operator._schema).partition("(")[2]
    for n, name in enumerate(names):
        signature = re.sub(rf"Tensor([?\[\]]* {name})\b", rf"Tensor(shared{n}!)\1", signature, count=1)
    twin = "_".join((*re.findall(r"\w+", str(operator)), "sharing", *names))
    while hasattr(torch.ops.mutsafe, twin):  # An operator of the same name has been defined anew.
        twin += "_again"
    _LIBRARY.define(twin + signature, tags=[tag for tag in operator.tags if tag.name != "inplace"])
    _LIBRARY.impl(twin, operator, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mutsafe::{twin}", operator, lib=_LIBRARY)
    return getattr(torch.ops.mutsafe, twin).default
