"""Why a node is a library call, in words for `explain`. A rule that declines a node gives its own reason."""

import torch
from torch.fx import Node

from ..compat.higher_order import OPERATOR_WRAPPERS
from ..compat.operators import HigherOrderOperator, Operator
from ..compat.schemas import is_builtin, with_effects
from ..quirks import eager_refuses_types
from .table import COMPLEX_RULES, RULES, fits_kernel, kernel_device, tensors_of

NO_COPY_KERNEL = "no kernel can access both the source and the target of this copy"
RANDOM = "ATen draws the random numbers, so that they are eager's"
TUNED = "the library's kernel is tuned for this work"
UNKNOWN_SIZE = "kernels cannot compute one of its sizes"

_LIBRARY_WORK = ("attention", "conv", "fft", "linalg", "_mm", "rnn", "lstm", "sort", "topk")  # Parts of names.
_BY_TAG = {
    torch.Tag.dynamic_output_shape: "the size of its result depends on data",
    torch.Tag.data_dependent_output: "it reads a tensor's value into Python",
    torch.Tag.nondeterministic_seeded: RANDOM,
}


def why_no_rule(node: Node) -> str:
    target, tensors = node.target, tensors_of(node)
    is_custom = isinstance(target, Operator) and not is_builtin(target)
    if is_custom or target in OPERATOR_WRAPPERS:
        return "it is not one of ATen's operators; it would fuse if it had an entry in `decompositions`"
    if target is with_effects:
        return "it has an effect, such as printing or raising, which must keep its place"
    if isinstance(target, HigherOrderOperator):
        return "it runs a subgraph or a kernel of the program's own"
    if not tensors or not isinstance(target, Operator):
        return "it computes or checks a Python value"
    if target in RULES or target in COMPLEX_RULES:
        return _why_no_kernel(node, tensors)
    if any(word in target.__name__ for word in _LIBRARY_WORK):
        return TUNED
    return next((_BY_TAG[tag] for tag in _BY_TAG if tag in target.tags), "mutsafe has no lowering rule for it")


def _why_no_kernel(node: Node, tensors: list[torch.Tensor]) -> str:
    """Why an operator's rule cannot be used on a node's operands and results."""
    if not all(map(fits_kernel, tensors)):
        return "kernels cannot access the type or the layout of one of its tensors"
    if eager_refuses_types(node):
        return "eager refuses operands of these types, and the call raises as eager does"
    if not (device := kernel_device(node)):
        return "its tensors are on different devices"
    is_complex = any(each.is_complex() for each in tensors)
    if node.target not in (COMPLEX_RULES if is_complex else RULES):
        return f"mutsafe has no lowering rule for it on {'complex' if is_complex else 'real'} tensors"
    return f"this target generates no kernels for {device.type} tensors"
