"""Mutation analysis: which storages a graph writes, and through which views.

It runs during AOTAutograd's own traces. So it costs no trace of its own, and sees inside composite
operators, checkpointed regions and the backward pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...compat.functionalization import hide_writes, in_backward, value_of, views_behind
from ...compat.tensor_state import (
    StorageKey,
    autograd_base,
    hint_of,
    inner_tensors,
    is_wrapper,
    storage_key,
    version_of,
)
from ...footprint import Footprint
from ...quirks import Remedy, find
from ..derivatives.histories import reached_from
from ..refusals import Unrepresentable
from ..source import traced_line


@dataclass(eq=False)
class Storage:
    """One allocation of the eager program."""

    root: Tensor  # Every other tensor on the storage is a view of this one.
    written_at: str | None = None
    relaid_at: str | None = None  # One of its tensors changes shape or strides in place.
    addressed_at: str | None = None  # Something depends on where in the storage the root starts.
    read_outside: bool = False  # A view takes in elements that are not the root's.
    drops_gradients: bool = False  # A differentiable view takes in elements that are not its source's.
    placed_like: "Storage | None" = None  # A scatter's result keeps the offset of its first argument.
    returned: bool = False
    unversioned: bool = False  # It has pieces from an unsafe split, whose version counters are their own.


@dataclass(eq=False, kw_only=True)
class Input(Storage):
    """The storage of a graph input, or of a tensor inside one."""

    position: int
    wrapped: bool  # The input is a tensor subclass, whose autograd state lives outside `root`.
    traced_as: StorageKey | None  # The fake storage of its placeholder.
    version_after_forward: int = 0
    copied_back: bool = False  # Autograd tracks a write, so AOTAutograd applies it after the graph.


class MutationAnalysis:
    """The storages that the latest trace of one graph has touched, and what it did to each."""

    def __init__(self) -> None:
        self._storages: dict[StorageKey | None, Storage] = {}
        self._arguments: Sequence[Any] = ()
        self._states: list[tuple[int, Any]] = []
        self.inputs: list[Input] = []
        self.versioned: list[int] = []  # The inputs whose version counters the eager forward moves.
        self.reached: list[int] = []  # The inputs that autograd's graph leads to, from the results and written inputs.
        self.in_forward = False
        self.has_read_hints = False  # Operands were compared at the present call's sizes, which no guard records.
        self.last_write: str | None = None

    def begin_forward(self, arguments: Sequence[Any]) -> None:
        self._arguments, self._states = arguments, [_autograd_state(argument) for argument in arguments]
        self.inputs = [
            Input(tensor, position=position, wrapped=is_wrapper(argument), traced_as=storage_key(value_of(tensor)))
            for position, argument in enumerate(arguments)
            for tensor in inner_tensors(argument)
        ]
        self._storages = {storage_key(each.root): each for each in self.inputs}
        self.in_forward = True

    def end_forward(self, results: Sequence[Any]) -> None:
        self.in_forward = False
        self._check_results(results)
        updated = [self._arguments[each.position] for each in self.inputs if each.copied_back or each.wrapped]
        self.reached = reached_from([*results, *updated], self._arguments, [state[1] for state in self._states])
        states = [_autograd_state(argument) for argument in self._arguments]
        self.versioned = [n for n, (now, before) in enumerate(zip(states, self._states)) if now[0] != before[0]]
        for each in self.inputs:
            each.version_after_forward = version_of(each.root)
            each.copied_back &= each.root.requires_grad
            has_new_history = states[each.position][1] is not self._states[each.position][1]
            if each.copied_back or each.wrapped:
                continue
            if has_new_history:
                raise Unrepresentable("an autograd function marks an input as dirty", each.written_at)
            # AOTAutograd would go by the grad mode, and take a write through `detach()` for a tracked one.
            hide_writes(each.root)

    def storage_of(self, tensor: Tensor) -> Storage:
        """The record of a tensor's storage. The observer asks before each view, so the first one seen is the root."""
        key = storage_key(tensor)
        if key not in self._storages:
            self._storages[key] = Storage(tensor)
        return self._storages[key]

    def is_known(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._storages

    def note_write(self, tensor: Tensor, *, tracked: bool) -> Storage:
        """Record a write, or refuse it. `tracked` says whether autograd gives the tensor a new history."""
        storage, line = self.storage_of(tensor), traced_line()
        if storage.written_at is None and Footprint.of(storage.root).may_overlap_itself():
            raise Unrepresentable("it writes to a tensor whose elements overlap each other")
        if self.in_forward:
            self.last_write = line
        elif in_backward() and (storage.returned or (isinstance(storage, Input) and storage.copied_back)):
            raise Unrepresentable("its backward pass writes to a result of its forward pass")
        if tracked and storage.addressed_at and not writes_reach_base(tensor) and _has_offset(autograd_base(tensor)):
            # Backward would repeat the view, with its absolute offset, on a gradient that has none.
            raise Unrepresentable("autograd tracks a write through as_strided to a tensor with a storage offset")
        if storage.drops_gradients:
            # Eager then derives the view from its base, and those elements get gradients after all.
            raise Unrepresentable("it writes a tensor after as_strided reached outside a differentiable view of it")
        storage.written_at = line
        if isinstance(storage, Input) and tracked and autograd_base(tensor) is storage.root:
            storage.copied_back = True
        _check_reach(storage)
        return storage

    def note_restride(self, source: Tensor, sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> None:
        """Record an `as_strided`, which addresses the storage whatever elements `source` has."""
        storage, width = self.storage_of(source), source.element_size()
        view = Footprint.at((source.storage_offset() if offset is None else offset) * width, sizes, strides, width)
        storage.read_outside |= not Footprint.of(storage.root).contains(view)
        storage.drops_gradients |= source.requires_grad and not Footprint.of(source).contains(view)
        if offset is not None or storage.read_outside:
            _note_addressed(storage, traced_line())
        _check_reach(storage)
        # Fake kernels do not check this. A call on a storage of another size gets a trace of its own.
        if storage.read_outside and not view.ends_within(hint_of(value_of(source).untyped_storage().nbytes()) or 0):
            raise Unrepresentable("as_strided reaches beyond the end of a storage")

    def note_scatter(self, source: Tensor, result: Tensor) -> None:
        storage = self.storage_of(result)
        storage.placed_like, storage.addressed_at = self.storage_of(source), traced_line()

    def versioned_in_backward(self) -> set[StorageKey | None]:
        return {each.traced_as for each in self.inputs if version_of(each.root) != each.version_after_forward}

    def _check_results(self, results: Sequence[Any]) -> None:
        """Refuse results that share written or reshaped memory. AOTAutograd gets only plain views of it right."""
        sharing: dict[Storage, list[Tensor]] = defaultdict(list)
        for result in results:
            for tensor in inner_tensors(result):
                sharing[self.storage_of(tensor)].append(tensor)
        for storage, tensors in sharing.items():
            storage.returned = True
            _note_addressed(storage.placed_like, storage.addressed_at)
            on_input = isinstance(storage, Input) and not storage.wrapped
            in_training = len(tensors) > 1 and any(tensor.requires_grad for tensor in tensors)
            if storage.written_at and (on_input or in_training):
                raise Unrepresentable(
                    "a result shares written memory with another tensor without being a plain view of it",
                    storage.written_at,
                )
            if storage.relaid_at and in_training:
                raise Unrepresentable(
                    "it reshapes in place a tensor whose memory several results share", storage.relaid_at
                )


def writes_reach_base(tensor: Tensor) -> bool:
    """Whether functionalization can undo each of the views that led to this tensor."""
    return not any(find(Remedy.SCATTER_BY_ADDRESS, name) for name in views_behind(tensor))


def _note_addressed(storage: Storage | None, line: str | None) -> None:
    while storage is not None:
        storage.addressed_at, storage = line, storage.placed_like


def _check_reach(storage: Storage) -> None:
    """Refuse a read outside a tensor's elements, unless it is an unwritten input, which still has its surroundings."""
    if storage.read_outside and (storage.written_at or not isinstance(storage, Input)):
        raise Unrepresentable("as_strided reaches outside the elements of a tensor", storage.addressed_at)


def _has_offset(tensor: Tensor) -> bool:
    return not statically_known_true(tensor.storage_offset() == 0)


def _autograd_state(argument: Any) -> tuple[int, Any]:
    return (version_of(argument), argument.grad_fn) if isinstance(argument, Tensor) else (0, None)
