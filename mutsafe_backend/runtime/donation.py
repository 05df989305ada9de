"""Buffer donation: lets backward write over a tensor that forward saved."""

import sys

import torch

from ..compat.tensors import is_only_tensor_on_its_memory


def take(inputs: list[torch.Tensor], place: int) -> None:
    """Clones `inputs[place]` unless only the list can reach it. With `retain_graph=True`, autograd can too."""
    probe = [object()]
    is_lone = sys.getrefcount(inputs[place]) == sys.getrefcount(probe[0])
    if not (is_lone and is_only_tensor_on_its_memory(inputs[place])):
        inputs[place] = inputs[place].clone()
