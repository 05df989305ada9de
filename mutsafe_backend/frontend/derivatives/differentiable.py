"""Takes over the backward pass of a compiled graph when it needs a graph itself, or gets batched or dual gradients."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat import autograd
from ...compat.dynamo import never_traced
from ...errors import UnsupportedError
from ...runtime.picker import picker
from ..aot_graph import Function
from ..capture.unused_results import absent_tangents
from ..refusals import Refusals, Unrepresentable
from ..source import first_line
from . import transforms
from .gradients import Gradients, Keeping, Pattern, is_plain
from .histories import packed_history, undifferentiable, unpacked

_NOTHING = torch.empty(0, device="cpu")
_calling = threading.local()  # It carries what a call keeps through AOTAutograd's wrappers, to the autograd node.


def differentiable(
    function: Function, node_type: Any, keeping: Keeping, gradients: Callable[[], Gradients], refusals: Refusals
) -> Function:
    """Wrap AOTAutograd's function, and replace the two methods of its autograd function, `node_type`.

    Each call's node keeps the histories of the inputs that it leads to, and the inputs that are Python numbers.
    A plain backward pass never asks for `gradients`.
    """
    plain_forward, plain_backward = node_type.forward, node_type.backward
    pick, with_elements = picker(keeping.positions), keeping.with_elements

    def call(*arguments: Any) -> Sequence[Any]:
        kept = _calling.kept = list(pick(arguments))
        for n in with_elements:
            if not kept[n].is_leaf:
                kept[n] = packed_history(kept[n])
        return function(*arguments)

    def run_forward(node: Any, *arguments: Any) -> Any:
        node.kept, _calling.kept = _calling.kept, None
        return plain_forward(node, *arguments)

    @never_traced
    def run_backward(node: Any, *given: Any) -> Any:
        if torch.is_grad_enabled() or autograd.may_be_transformed():
            backward = _Backward(node, autograd.unboxed(node_type, given), gradients())
            return backward.run(functools.partial(plain_backward, node, *given), refusals)
        return plain_backward(node, *given)

    node_type.forward, node_type.backward = staticmethod(run_forward), staticmethod(run_backward)
    return call


class _Backward:
    """One backward pass of one autograd node, which was `given` these gradients."""

    def __init__(self, node: Any, given: Sequence[Any], gradients: Gradients) -> None:
        forward = gradients.forward
        self._node, self._given, self._forward, self._gradients = node, given, forward, gradients
        self._slots = dict(zip(forward.backward.tangents, forward.sources))
        self._absent = absent_tangents(self._slots)

    def run(self, plain: Callable[[], Sequence[Any]], refusals: Refusals) -> Sequence[Any]:
        """The gradients of the inputs. `plain` is the ordinary backward pass."""
        forward, is_transformed = self._forward, transforms.is_transformed(self._given)
        if not (torch.is_grad_enabled() or is_transformed):
            return plain()
        try:
            if refusal := forward.opacity:
                raise refusal.without_frames()
            if torch.is_grad_enabled():
                present = tuple(slot for position, slot in self._slots.items() if position not in self._absent)
                pull_back = functools.partial(self._pull_back, present, self._wanted())
                return transforms.through_linear(pull_back, [self._given[slot] for slot in present])
        except Unrepresentable as refusal:
            if is_transformed:
                raise UnsupportedError(f"a gradient cannot be batched or dual, because {refusal.description}") from None
            # These gradients are right, and raise only if they are differentiated.
            with torch.no_grad():
                results = plain()
            return undifferentiable(results, [*map(unpacked, self._node.kept), *self._given], refusal.description)
        tangents = [self._given[slot] for slot in forward.sources]
        results = transforms.run_uncompiled(forward.backward, self._residuals, tangents, self._absent, refusals)
        return tuple(results[: len(forward.examples)])  # Without the tokens of effects.

    @functools.cached_property
    def _residuals(self) -> list[Any]:
        """A checkpoint around the call lets them be unpacked only once."""
        return [each.detach() if isinstance(each, Tensor) else each for each in autograd.saved_values(self._node)]

    def _wanted(self) -> tuple[int, ...]:
        """The inputs whose gradients this run of the engine needs. A force needs none of the weights'."""
        tensors = [n for n, example in enumerate(self._forward.examples) if isinstance(example, Tensor)]
        edges = zip(tensors, self._node.next_functions, strict=True)
        return tuple(position for position, (following, _) in edges if autograd.is_needed(following))

    def _pull_back(self, slots: tuple[int, ...], wanted: tuple[int, ...], given: Sequence[Tensor]) -> list[Any]:
        forward = self._forward
        if not (slots and wanted):
            return [None] * len(forward.examples)
        if not all(map(is_plain, given)):
            raise Unrepresentable(
                "its backward pass gets a sparse or wrapped gradient", first_line(forward.graph.graph)
            )
        arguments: list[Any] = [_NOTHING if isinstance(example, Tensor) else None for example in forward.examples]
        for position, kept in zip(forward.keeping.positions, self._node.kept):
            arguments[position] = unpacked(kept)
        pattern = Pattern(slots, tuple(gradient.requires_grad for gradient in given), wanted)
        function = self._gradients.function_for(pattern, tuple(arguments[n] for n in forward.integers))
        arguments += [*self._residuals, *(gradient.resolve_conj().resolve_neg() for gradient in given)]
        with autograd.without_autocast():
            found = dict(zip(wanted, function(*arguments)))
        return [found.get(position) for position in range(len(forward.examples))]
