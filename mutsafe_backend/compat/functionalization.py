"""The tensors and the dispatch mode with which AOTAutograd takes the writes out of a program."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, disable_fake_tensor_cache
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.traceback import get_current_meta
from torch.utils import _python_dispatch

__all__ = ["FunctionalTensor"]


class Interposer(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that sees each operator after autograd has recorded it, and before it is made functional."""

    supports_higher_order_operators = True

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FunctionalTensor and kind is not FakeTensor for kind in types):
            return NotImplemented  # The subclass comes back with operators on its inner tensors.
        return self.dispatch(operator, args, kwargs or {})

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


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def mark_as_backward() -> None:
    """Mark the nodes that are being traced, which AOTAutograd fails to do in the backward of an autograd function."""
    get_current_meta().setdefault("partitioner_tag", "is_backward")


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


def views_behind(tensor: Any) -> list[str]:
    """The names of the view operators that lead from a functional tensor's base to the tensor."""
    views = torch._C._functionalization.get_view_meta_sequence(tensor.elem)
    return [type(view).__name__.removesuffix("_ViewMeta") for view in views]


def count_writes(tensor: Any) -> int:
    return torch._functionalize_mutation_counter(tensor.elem)


def hide_writes(tensor: Any) -> None:
    """Have AOTAutograd keep the writes so far inside the graph, and leave the version counter to us."""
    for _ in range(count_writes(tensor)):
        tensor.mark_mutation_hidden_from_autograd()


def keeping_offsets() -> contextlib.AbstractContextManager[None]:
    """Turn off the cache of fake results, whose tensors have lost their storage offsets."""
    mode = detect_fake_mode()
    assert mode is not None
    return disable_fake_tensor_cache(mode)
