"""Asks the real kernel about a call's dtypes, on which the fake kernel may be more lenient or promote otherwise."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .kernel_probe import CannotProbe, ProbeTensor, real_results
from .operators import Operator
from .pure_trace import tree_leaves
from .tensor_state import hint_of

# Their miniatures would be large or would not fit each other.
_SIZE_PARAMETERS = {"size", "output_size", "repeats", "pad", "device"}


def eager_refuses_types(node: Node) -> bool:
    """As for `gelu` of integers. Such a call is neither decomposed nor lowered, so ATen raises as it does in eager."""
    operator = node.target
    if not (isinstance(operator, Operator) and _is_asked(operator)):
        return False
    if torch.Tag.nondeterministic_seeded in operator.tags or "backward" in operator.name():
        return False
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    floats = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    # A GPU takes other mixtures of floats than the CPU, on which the question is put.
    if not tensors or (tensors[0].is_floating_point() and (len(floats) == 1 or not tensors[0].is_cpu)):
        return False
    suspects = floats | {tensors[0].dtype}

    def in_float32(tensor: Tensor) -> ProbeTensor:
        return _plain(tensor)._replace(dtype=torch.float32 if tensor.dtype in suspects else tensor.dtype)

    try:
        # The second call shows that the first did not fail for being a probe_tensor.
        return real_results(operator, args, kwargs, _plain) is None and bool(
            real_results(operator, args, kwargs, in_float32)
        )
    except CannotProbe:
        return False


def eager_result_type(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype | None:
    """The dtype of a call's one result, or None if the kernel does not say."""
    try:
        results = real_results(operator, args, kwargs, _plain) if _is_asked(operator) else None
    except CannotProbe:
        return None
    return results[0].dtype if results else None


@functools.cache
def _is_asked(operator: Operator) -> bool:
    takes_sizes = any(parameter.name in _SIZE_PARAMETERS for parameter in operator._schema.arguments)
    return operator.namespace == "aten" and not (takes_sizes or operator.is_view or operator._schema.is_mutable)


def _plain(tensor: Tensor) -> ProbeTensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CannotProbe
    sizes = tuple(min(hint_of(size) or 2, 2) for size in tensor.shape)
    return ProbeTensor(sizes, tuple(2**dim for dim in reversed(range(tensor.ndim))), tensor.dtype)
