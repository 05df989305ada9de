"""One CUDA graph, with the copies that carry a call into it and out of it.

The graph leaves its outputs at the same addresses on every replay. Results are copied to new memory, so the caller
owns them as in eager. What forward only saves for backward is lent instead, and the graph is not replayed again
until autograd has let go of all of it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import cuda_graphs
from ..compat.tensor_state import StorageKey, is_autograd_view, storage_key, untracked
from ..compat.tensors import alias
from ..footprint import Footprint
from ..frontend.aot_graph import BoxedFunction
from ..ir.expr import KERNEL_TYPES
from ..runtime.tensors import view, with_bits_toggled
from .interface import Interface
from .obstacles import Uncapturable

Record = Callable[[Callable[[], Sequence[Any]]], tuple[cuda_graphs.Graph, Sequence[Any]]]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


class Capture:
    def __init__(
        self, interface: Interface, launch: BoxedFunction, inputs: list[Any], staged: Sequence[int], record: Record
    ) -> None:
        """Captures `launch`. Capturing does none of the work, and changes no input."""
        with torch.inference_mode(False):  # Later calls write these in any mode.
            buffers = {n: inputs[n].new_empty(_length(inputs[n])) for n in staged}
        self._staged, self._written = staged, [n for n in staged if n in interface.written]
        self._inward = _Transfer(list(buffers.values()))
        self._inward.fill(inputs[n] for n in staged)
        given = [alias(buffers[n], (*x.shape,), x.stride(), 0) if n in buffers else x for n, x in enumerate(inputs)]
        is_seeded = interface.draws and interface.device.type == "cuda"
        self._random = cuda_graphs.RandomState(interface.device) if is_seeded else None
        self._graph, self._outputs = _recorded(interface, launch, given, record)
        self._outward = _Transfer([*(buffers[n] for n in self._written), *self._outputs.copied])
        self.lent = self._outputs.lent
        self._storages = [tensor.untyped_storage() for tensor in self.lent]
        self._own_holders = self._holders()
        self.staged_bytes = sum(buffer.nbytes for buffer in buffers.values())

    def is_idle(self) -> bool:
        """Whether everything that the last replay lent has come back."""
        return self._holders() == self._own_holders

    def draws_as_eager(self) -> bool:
        return self._random is None or self._random.draws_as_default()

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        with untracked():
            self._inward.fill(inputs[n] for n in self._staged)
            if self._random:
                self._random.replay(self._graph)
            else:
                self._graph.replay()
            fresh = list(map(torch.empty_like, self._outputs.copied))
            self._outward.drain([*(inputs[n] for n in self._written), *fresh])
        return self._outputs.rebuild(inputs, fresh)

    def _holders(self) -> list[int]:
        return list(map(cuda_graphs.storage_holders, self._storages))


def _recorded(
    interface: Interface, launch: BoxedFunction, inputs: list[Any], record: Record
) -> tuple[cuda_graphs.Graph, "_Outputs"]:
    """Records a launch, and returns the graph and how to rebuild its outputs.

    The tensors that the launcher returned end here, so they never count as holders of what is lent.
    """
    graph, outputs = record(lambda: launch(list(inputs)))
    return graph, _Outputs(interface, [*inputs, *interface.constants], outputs)


class _Transfer:
    """Copies between a capture's own flat buffers and as many other tensors, in one launch whatever their dtypes."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        dtypes = {buffer.dtype for buffer in buffers}
        # ATen's copy of a list is one launch only for one type, and refuses rare types such as uint32.
        is_plain = len(dtypes) <= 1 and dtypes.issubset(KERNEL_TYPES)
        self._unit = None if is_plain else _INTEGERS[min(dtype.itemsize for dtype in dtypes)]
        self._sizes = [tuple(buffer.shape) for buffer in buffers]
        self._buffers = self._flat(buffers)

    def fill(self, sources: Iterable[Tensor]) -> None:
        if self._buffers:
            cuda_graphs.copy_each(self._buffers, self._flat(sources))

    def drain(self, targets: Iterable[Tensor]) -> None:
        if self._buffers:
            cuda_graphs.copy_each(self._flat(targets), self._buffers)

    def _flat(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The memory from each tensor's first element to its last. An alias has a version counter of its own."""
        spans = [alias(tensor, size, (1,), 0) for tensor, size in zip(tensors, self._sizes)]
        return spans if self._unit is None else [span.view(self._unit) for span in spans]


class _View(NamedTuple):
    """An output as a view of its root: an input, or the tensor that owns a storage of the graph's."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    bits: tuple[bool, bool]
    is_view: bool

    @staticmethod
    def of(tensor: Tensor, root: Tensor) -> "_View":
        offset = int(tensor.storage_offset() - root.storage_offset() * root.itemsize // tensor.itemsize)
        bits = tensor.is_conj() != root.is_conj(), tensor.is_neg() != root.is_neg()
        return _View(tensor.shape, tensor.stride(), offset, tensor.dtype, bits, is_autograd_view(tensor))

    def onto(self, root: Tensor) -> Tensor:
        tensor = with_bits_toggled(view(root, self.sizes, self.strides, self.offset, self.dtype), *self.bits)
        return tensor if self.is_view else tensor.detach()


class _Outputs:
    """How to make a call's outputs, which share memory with each other and with inputs as the captured ones did."""

    def __init__(self, interface: Interface, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        sharers = _by_own_storage(interface, operands, outputs)
        copied = [places for places in sharers.values() if places[0] < interface.results]
        lent = [places for places in sharers.values() if places[0] >= interface.results]
        self._template = [None if isinstance(output, Tensor) else output for output in outputs]
        self._shapes: list[tuple[Sequence[int], Sequence[int]]] = []  # Of the root that each storage gets.
        flats: list[Tensor] = []
        roots: dict[int, tuple[int, Tensor]] = {}
        for number, places in enumerate([*copied, *lent], len(operands) - len(interface.constants)):
            flat, root = _flat_and_root([outputs[place] for place in places])
            flats.append(flat)
            self._shapes.append((tuple(root.shape), root.stride()))
            roots |= dict.fromkeys(places, (number, root))
        self.copied, self.lent = flats[: len(copied)], flats[len(copied) :]
        # For each tensor: the place of an earlier output that is the same object, its root, and how it views that.
        self._tensors: list[tuple[int, int, int, _View | None]] = []
        firsts: dict[int, int] = {}
        for place, output in enumerate(outputs):
            if isinstance(output, Tensor):
                number, root = roots.get(place) or (n := interface.viewed_inputs[place], operands[n])
                how = None if output is root else _View.of(output, root)
                self._tensors.append((place, firsts.setdefault(id(output), place), number, how))

    def rebuild(self, inputs: Sequence[Any], fresh: Sequence[Tensor]) -> list[Any]:
        owners = (alias(flat, *shape, 0) for flat, shape in zip((*fresh, *self.lent), self._shapes))
        roots, outputs = [*inputs, *owners], self._template.copy()
        for place, first, number, how in self._tensors:
            outputs[place] = outputs[first] if first < place else how.onto(roots[number]) if how else roots[number]
        return outputs


def _by_own_storage(
    interface: Interface, operands: Sequence[Any], outputs: Sequence[Any]
) -> dict[StorageKey | None, list[int]]:
    """The places of the outputs on each storage that the graph itself allocates."""
    given = set(map(storage_key, operands))
    inputs = len(operands) - len(interface.constants)
    sharers: dict[StorageKey | None, list[int]] = {}
    for place, output in enumerate(outputs):
        if not isinstance(output, Tensor):
            continue
        storage, viewed = storage_key(output), interface.viewed_inputs.get(place, inputs)
        if storage is None or output.is_quantized or output.is_nested:
            raise Uncapturable(f"its output {place} is no plain tensor")
        if storage not in given:
            sharers.setdefault(storage, []).append(place)
        elif viewed >= inputs or storage != storage_key(operands[viewed]):
            raise Uncapturable(f"a library call returns the memory of an input or a constant as output {place}")
    return sharers


def _flat_and_root(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """All of the storage that these tensors share, and the one of them that owns it, or else that storage again."""
    first = min(tensors, key=lambda tensor: tensor.itemsize)
    plain = with_bits_toggled(first, first.is_conj(), first.is_neg())
    flat = alias(plain, (first.untyped_storage().nbytes() // first.itemsize,), (1,), -first.storage_offset())
    whole = (each for each in tensors if each.dtype == flat.dtype and not (each.is_conj() or each.is_neg()))
    return flat, next((each for each in whole if not (each.storage_offset() or is_autograd_view(each))), flat)


def _length(tensor: Tensor) -> int:
    return int(Footprint.of(tensor).length) // tensor.itemsize
