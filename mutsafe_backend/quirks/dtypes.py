"""Asks the real kernel about a call's dtypes, on which the fake kernel may be more lenient or promote otherwise."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..compat.fakes import values_of
from ..compat.operators import Operator
from ..compat.pure_trace import tree_leaves
from ..compat.schemas import is_seeded
from ..compat.tensor_state import hint_of
from .kernel_probe import CannotProbe, ProbeTensor, real_results, require_strides

# With these, probe tensors would be large or would not fit each other.
_SIZE_PARAMETERS = {"size", "output_size", "repeats", "pad", "device"}


def kernel_refuses(node: Node) -> bool:
    """Whether the real kernel raises on the dtypes of this call, as that of `gelu` does on integers."""
    operator = node.target
    assert isinstance(operator, Operator)
    takes_gradient = any(parameter.name.startswith("grad") for parameter in operator._schema.arguments)
    if takes_gradient or is_seeded(operator):
        return False
    args, kwargs = values_of((node.args, node.kwargs))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    floats = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    # A GPU takes other mixtures of floats than the CPU, on which the question is put.
    if not tensors or (tensors[0].is_floating_point() and (len(floats) == 1 or not tensors[0].is_cpu)):
        return False
    suspects = floats | {tensors[0].dtype}

    def in_float32(tensor: Tensor) -> ProbeTensor:
        return _plain(tensor)._replace(dtype=torch.float32 if tensor.dtype in suspects else tensor.dtype)

    try:
        # The second call shows that the first did not fail for being shrunken.
        return real_results(operator, args, kwargs, _plain) is None and bool(
            real_results(operator, args, kwargs, in_float32)
        )
    except CannotProbe:
        return False


def result_type(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.dtype | None:
    """The dtype of a call's one result, or None if the kernel does not say."""
    try:
        results = real_results(operator, args, kwargs, _plain)
    except CannotProbe:
        return None
    return results[0].dtype if results else None


def can_probe(operator: Operator) -> bool:
    takes_sizes = any(parameter.name in _SIZE_PARAMETERS for parameter in operator._schema.arguments)
    return not (takes_sizes or operator.is_view or operator._schema.is_mutable)


def _plain(tensor: Tensor) -> ProbeTensor:
    require_strides(tensor)
    sizes = tuple(min(hint_of(size) or 2, 2) for size in tensor.shape)
    return ProbeTensor(sizes, tuple(2**dim for dim in reversed(range(tensor.ndim))), tensor.dtype)
