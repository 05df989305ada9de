"""Making arguments of offsets, so that kernels which differ only in those share one function."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..ir.arithmetic import nonnegative
from ..ir.index import Index, Symbol, by_varying_part, hint
from ..ir.kernel import Kernel
from ..ir.traversal import Rewriter


class Shared(NamedTuple):
    """A kernel by instance that has symbols in place of some offsets, and the values of those."""

    kernel: Kernel
    offsets: Mapping[Symbol, Index]


def share_offsets(kernels: Iterable[Kernel]) -> dict[Kernel, Shared]:
    """Names the offsets that differ among similar kernels, such as the pieces of a `stack` or a recurrence's steps.

    Similarity is only a guess, since emitters share a function only if its text is equal.
    """
    similar: defaultdict[Hashable, dict[Kernel, list[Index]]] = defaultdict(dict)
    for kernel in kernels:
        flat = kernel.by_instance
        steps = {scan.step for scan in flat.scans}
        indices = [index for index in dict.fromkeys(flat.indices) if index not in steps]
        shape = tuple(repr(index - _offset(index)) for index in indices)
        similar[kernel.name, len(flat.nodes), shape][kernel] = indices
    shared: dict[Kernel, Shared] = {}
    for group in similar.values():
        moves = [tuple(_offset(index) - _offset(column[0]) for index in column) for column in zip(*group.values())]
        shared |= {kernel: _shared(kernel.by_instance, indices, moves) for kernel, indices in group.items()}
    return shared


def _shared(kernel: Kernel, indices: Sequence[Index], moves: Sequence[tuple[Index, ...]]) -> Shared:
    """Indices that move alike from kernel to kernel share a symbol, so a compiler still sees them as neighbours."""
    symbols: dict[Hashable, Symbol] = {}
    offsets: dict[Symbol, Index] = {}
    named: dict[Index, Index] = {}
    for index, move in zip(indices, moves):
        if any(distance != 0 for distance in move):
            offset = _offset(index)
            symbol = symbols.setdefault((move, index - offset), _symbol(len(symbols), offset))
            named[index] = symbol + offset - offsets.setdefault(symbol, offset)
    return Shared(kernel.rewritten(_Naming(named)) if named else kernel, offsets)


def _offset(index: Index) -> Index:
    """The part of an index that is the same in all iterations."""
    return by_varying_part(index).get((), 0)


def _symbol(number: int, offset: Index) -> Symbol:
    return Symbol(f"offset{number}", 0 if nonnegative(offset) else None, hint(offset))


class _Naming(Rewriter):
    """Gives some indices other offsets."""

    def __init__(self, offsets: Mapping[Index, Index]) -> None:
        super().__init__()
        self._offsets = offsets

    def index(self, index: Index) -> Index:
        rebuilt = super().index(index)
        return rebuilt - _offset(index) + self._offsets[index] if index in self._offsets else rebuilt
