"""The sandbox, in which code leaves no trace on the caller's tensors, objects or random state."""

import contextlib
import functools
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from ...compat.inspection import outside_saved_tensor_hooks
from .copies import Copies, gradient_of
from .reachable import leaves_in, substituted


@dataclass(frozen=True)
class Sandbox:
    roots: Mapping[str, Any]  # The roots, with copies in place of all tensors.
    tensors: Mapping[str, Tensor]  # Those copies, by name.
    leaves: Mapping[str, Tensor]  # Where their gradients arrive.
    originals: Mapping[str, Tensor]


@contextlib.contextmanager
def sandbox(roots: Mapping[str, Any]) -> Iterator[Sandbox]:
    """Replaces each tensor and array that `roots` reach with a copy, and restores them and the random state on exit."""
    found = leaves_in(roots)
    tensors = {name: leaf for name, leaf in found.items() if isinstance(leaf, Tensor)}
    gradients = [gradient for tensor in tensors.values() if (gradient := gradient_of(tensor)) is not None]
    copies = Copies([*tensors.values(), *gradients])
    arrays = {id(leaf): leaf.copy("K") for leaf in found.values() if isinstance(leaf, numpy.ndarray)}

    def copy(leaf: Any) -> Any:
        return copies.of(leaf) if isinstance(leaf, Tensor) else arrays.get(id(leaf), leaf)

    with contextlib.ExitStack() as undo:
        for generator in generators_among(found):
            undo.callback(generator.set_state, generator.get_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(functools.partial(numpy.random.set_state, numpy.random.get_state()))
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.enter_context(outside_saved_tensor_hooks())
        copied_roots = undo.enter_context(substituted(roots, copy))
        leaves: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if (leaf := copies.autograd_leaf(tensor)) is not None:
                is_whole = (leaf.shape, leaf.stride()) == (tensor.shape, tensor.stride())
                leaves.setdefault(id(leaf), (name if is_whole else f"the base of {name}", leaf))
        copied = {name: copies.of(each) for name, each in tensors.items()}
        yield Sandbox(copied_roots, copied, dict(leaves.values()), tensors)


def generators_among(leaves: Mapping[str, Any]) -> list[torch.Generator]:
    """Torch's default generators, followed by the generators among `leaves`."""
    own = (leaf for leaf in leaves.values() if isinstance(leaf, torch.Generator))
    return [torch.default_generator, *torch.cuda.default_generators, *own]
