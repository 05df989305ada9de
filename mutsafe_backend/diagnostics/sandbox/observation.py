"""Runs a call once on copies, and records everything that its caller could see afterwards."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from ...compat.tensor_state import storage_key, version_of
from .copies import gradient_of, has_memory, whole_storage
from .isolation import Sandbox, generators_among, sandbox
from .reachable import leaves_in
from .rounding import perturbed_rounding

RESULT = "result"


@dataclass
class Observation:
    error: Exception | None = None
    backward_error: Exception | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)  # Arguments, state and results, after the call.
    plain_results: dict[str, Any] = field(default_factory=dict)
    surroundings: dict[str, Tensor] = field(default_factory=dict)  # Storages of which the inputs are only a part.
    gradients: dict[str, Tensor] = field(default_factory=dict)
    written: list[str] = field(default_factory=list)  # The inputs whose version counters have moved.
    overwritten: dict[str, Tensor] = field(default_factory=dict)  # What the updated tensors held before.
    random_state: list[Tensor] = field(default_factory=list)

    @property
    def values(self) -> dict[str, Tensor]:
        return self.tensors | self.surroundings | self.gradients


def observe(
    function: Callable[..., Any], inputs: Mapping[str, Any], *, order: int = 1, seed: int | None = None
) -> Observation:
    """Calls `function` on copies of the named inputs, and takes derivatives up to `order`.

    With a seed, operators round at random.
    """
    seen = Observation()
    with sandbox(inputs) as box:
        storages = _storages(box.tensors)
        before = {name: (version_of(tensor), tensor.grad_fn) for name, tensor in box.tensors.items()}
        with contextlib.nullcontext() if seed is None else perturbed_rounding(seed, storages.values()):
            try:
                result = function(*box.roots.values())
            except Exception as error:
                return Observation(error)
            found = leaves_in({**box.roots, RESULT + "'" * (RESULT in inputs): result})
            _sort_into(seen, found)
            if order:
                _differentiate(seen, box, [history for _, history in before.values()], order)
        seen.written = [name for name, tensor in box.tensors.items() if version_of(tensor) != before[name][0]]
        old = {id(box.tensors[name]): box.originals[name] for name in seen.written if has_memory(box.tensors[name])}
        seen.overwritten = {name: old[id(each)].detach() for name, each in seen.tensors.items() if id(each) in old}
        seen.surroundings = {
            f"the storage around {name}": storage
            for name, storage in storages.items()
            if storage.numel() > box.tensors[name].numel()
        }
        seen.random_state = [generator.get_state() for generator in generators_among(found)]
    return seen


def _storages(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The whole storages of `tensors`, each under the name of a tensor in it. Those of mixed dtypes are left out."""
    names_by_storage = collections.defaultdict(list)
    for name, tensor in tensors.items():
        if has_memory(tensor):
            names_by_storage[storage_key(tensor)].append(name)
    uniform = (names[0] for names in names_by_storage.values() if len({tensors[name].dtype for name in names}) == 1)
    return {name: whole_storage(tensors[name]) for name in uniform}


def _sort_into(seen: Observation, found: Mapping[str, Any]) -> None:
    for name, leaf in found.items():
        if isinstance(leaf, Tensor):
            seen.tensors[name] = leaf
            if (gradient := gradient_of(leaf)) is not None:
                seen.gradients[f"{name}.grad"] = gradient
        elif isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "biufc":
            seen.tensors[name] = torch.from_numpy(leaf.copy())
        elif name.startswith(RESULT) and not isinstance(leaf, numpy.ndarray | torch.Generator):
            seen.plain_results[name] = leaf


def _differentiate(seen: Observation, box: Sandbox, old_histories: Sequence[Any], order: int) -> None:
    """Runs backward `order` times, each from the gradients of the time before, and records the gradients.

    They are linear in the cotangents, so one random choice suffices.
    """
    old = {id(history) for history in old_histories} | {id(None)}
    try:
        ends = [
            tensor
            for name, tensor in seen.tensors.items()
            if id(tensor.grad_fn) not in old or (tensor.grad_fn and name.startswith(RESULT))
        ]
        if not ends or not box.leaves:
            return
        generator = torch.Generator().manual_seed(0)
        with contextlib.ExitStack() as stack:
            for device in {"cpu", *(end.device.type for end in ends)} - {"meta"}:
                stack.enter_context(torch.autocast(device, enabled=False))
            leaves = dict(box.leaves)
            for level in range(1, order + 1):
                cotangents = [_random_like(generator, end).requires_grad_(level < order) for end in ends]
                found = _gradients(ends, leaves, cotangents, create_graph=level < order)
                title = "the gradient" if level == 1 else f"the order-{level} gradient"
                seen.gradients |= {f"{title} of {name}": gradient for name, gradient in found.items()}
                # In a network the cotangents have a history too.
                leaves |= {f"cotangent {n} of order {level}": each for n, each in enumerate(cotangents)}
                ends = list(found.values())
    except Exception as error:
        seen.backward_error = error


def _gradients(
    ends: Sequence[Tensor], leaves: Mapping[str, Tensor], cotangents: Sequence[Tensor], *, create_graph: bool
) -> dict[str, Tensor]:
    """The gradient of each leaf. It is zeros where no end leads to the leaf."""
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if tracked := [(end, cotangent) for end, cotangent in zip(ends, cotangents) if end.requires_grad]:
        roots, given = zip(*tracked)
        found = torch.autograd.grad(roots, list(leaves.values()), given, create_graph=create_graph, allow_unused=True)
    return {name: torch.zeros_like(leaf) if each is None else each for (name, leaf), each in zip(leaves.items(), found)}


def _random_like(generator: torch.Generator, tensor: Tensor) -> Tensor:
    if not has_memory(tensor):
        return torch.ones_like(tensor)
    dtype = torch.complex64 if tensor.is_complex() else torch.float32
    return torch.randn(tensor.shape, generator=generator, dtype=dtype, device="cpu").to(tensor.device, tensor.dtype)
