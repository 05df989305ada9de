"""Tensors that stand for a place in autograd's graph, and a node that refuses to be differentiated."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from ...compat.autograd import SavedTensor, saved_without_elements
from ...compat.dynamo import never_traced
from ...compat.tensor_state import storage_key
from ...errors import UnsupportedError

_unsafe_view = torch.ops.aten._unsafe_view.default


def packed_history(tensor: Tensor) -> Any:
    """What `unpacked` makes a tensor of, whose gradient goes where that of `tensor` goes now. It holds no elements."""
    return saved_without_elements(tensor) or _emptied_view(tensor)


def unpacked(kept: Any) -> Any:
    return kept.unpack() if isinstance(kept, SavedTensor) else kept


@torch.enable_grad()  # A graph may turn it on itself.
def _emptied_view(tensor: Tensor) -> Tensor:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_nested or not storage_key(tensor):
        return undifferentiable([torch.empty(0)], [tensor], "an input is no plain tensor")[0]
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    # Autograd takes this view for a new tensor, and has noted its shape before it is emptied.
    history = _unsafe_view(tensor, tensor.shape)
    history.data = tensor.new_empty(0)
    return history


def edges_behind(values: Iterable[Any]) -> set[tuple[Any, int]]:
    """Each node that autograd's graph leads to from the tensors among these values, with the number of its output."""
    pending = [(value.grad_fn, value.output_nr) for value in values if isinstance(value, Tensor)]
    edges = set()
    while pending:
        if (edge := pending.pop())[0] is not None and edge not in edges:
            edges.add(edge)
            pending += edge[0].next_functions
    return edges


def reached_from(results: Iterable[Any], arguments: Sequence[Any], histories: Sequence[Any]) -> list[int]:
    """The positions of the arguments that autograd's graph leads to from these results, given their first nodes."""
    nodes = {node for node, _ in edges_behind(results)}
    leaves = {id(getattr(node, "variable", None)) for node in nodes}
    return [
        position
        for position, (each, history) in enumerate(zip(arguments, histories))
        if history in nodes or (each is not None and id(each) in leaves)
    ]


def undifferentiable(values: Sequence[Any], sources: Sequence[Any], reason: str) -> tuple[Any, ...]:
    """The values, with a history that leads to `sources` and raises if a derivative is sent through it."""
    return _Undifferentiable.apply(values, reason, *sources)


class _Undifferentiable(Function):
    @staticmethod
    def forward(ctx: Any, values: Sequence[Any], reason: str, *sources: Any) -> tuple[Any, ...]:
        ctx.reason = reason
        return tuple(value.detach() if isinstance(value, Tensor) else value for value in values)

    @staticmethod
    @never_traced
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise UnsupportedError(f"the gradient of a compiled graph cannot be differentiated, because {ctx.reason}")
