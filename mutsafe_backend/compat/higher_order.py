"""How torch's higher-order operators encode their arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize, triton_kernel_wrap
from torch._higher_order_ops.flex_attention import _math_attention_inner, sdpa_dense_backward
from torch.utils._pytree import tree_leaves

from .operators import Operator
from .schemas import written_parameters

auto_functionalized = auto_functionalize.auto_functionalized
auto_functionalized_v2 = auto_functionalize.auto_functionalized_v2
OPERATOR_WRAPPERS = (auto_functionalized, auto_functionalized_v2)
can_auto_functionalize = auto_functionalize.can_auto_functionalize
flex_attention, flex_scores_in_eager = torch.ops.higher_order.flex_attention, _math_attention_inner
flex_attention_backward = torch.ops.higher_order.flex_attention_backward
is_tensorlist_like_type = torch._library.utils.is_tensorlist_like_type
triton_kernel_functional = triton_kernel_wrap.triton_kernel_wrapper_functional
triton_kernel_mutation = triton_kernel_wrap.triton_kernel_wrapper_mutation


def flex_backward_in_eager(*args: Any) -> Any:
    """Before 2.14, torch gives a gradient to the captured tensors that require one, and no tensor of a graph does."""
    joint_graph, captured = args[8], args[12]
    gradients = tree_leaves(joint_graph.graph.output_node().args)[5:]  # After those of the score and its four indices.
    marked = (
        each if gradient is None else each.detach().requires_grad_()
        for each, gradient in zip(captured, gradients, strict=True)
    )
    return sdpa_dense_backward(*args[:12], tuple(marked), *args[13:])  # type: ignore[call-arg]


def allocates_its_targets(op: Operator) -> bool:
    """Whether `auto_functionalized_v2` makes the `out=` arguments itself, in place of taking bases."""
    return hasattr(torch.Tag, "out") and torch.Tag.out in op.tags


def take_written_views(op: Operator, kwargs: dict[str, Any]) -> Mapping[str, Any]:
    """Remove the description of the written arguments from the keywords of `auto_functionalized_v2`.

    Each is None, a list, or an object with a `base_index` and perhaps a `size`, `stride` and
    `storage_offset`, or a `dim`, `start` and `end`.
    """
    names, types = auto_functionalize.get_mutable_args(op)
    return auto_functionalize.read_view_information_from_args(names, types, kwargs, kwargs.pop("_all_bases"))


def cloned_arguments(wrapper: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a functional wrapper clones before it makes its call. Any other function has none."""
    if wrapper is auto_functionalized:
        return [kwargs[name] for name in written_parameters(args[0])]
    if wrapper is triton_kernel_functional:
        return [kwargs["kwargs"][name] for name in kwargs["tensors_to_clone"]]
    return list(kwargs.get("_all_bases", ())) if wrapper is auto_functionalized_v2 else []
