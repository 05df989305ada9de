"""Making arguments of offsets, so that kernels which differ only in those share one function."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from ..ir.arithmetic import nonnegative
from ..ir.index import Index, Symbol, by_varying_part, hint
from ..ir.kernel import Kernel
from ..ir.traversal import Rewriter


class Shared(NamedTuple):
    """A kernel that has symbols in place of some offsets, and the values of those."""

    kernel: Kernel
    offsets: Mapping[Symbol, Index]


def share_offsets(kernels: Iterable[Kernel]) -> dict[Kernel, Shared]:
    """Names the offsets that differ among similar kernels, such as the pieces of a `stack` or a recurrence's steps.

    Similarity is only a guess, since emitters share a function only if its text is equal.
    """
    similar: defaultdict[Hashable, dict[Kernel, list[Index]]] = defaultdict(dict)
    for kernel in kernels:
        steps = {scan.step for scan in kernel.scans}
        indices = [index for index in dict.fromkeys(kernel.indices) if index not in steps]
        shape = tuple(repr(index - _offset(index)) for index in indices)
        similar[kernel.name, len(kernel.nodes), shape][kernel] = indices
    shared = {}
    for group in similar.values():
        differs = [len(set(map(_offset, column))) > 1 for column in zip(*group.values())]
        for kernel, indices in group.items():
            named = [index for index, is_named in zip(indices, differs) if is_named]
            symbols = {index: _symbol(number, _offset(index)) for number, index in enumerate(named)}
            offsets = {symbol: _offset(index) for index, symbol in symbols.items()}
            shared[kernel] = Shared(kernel.rewritten(_Naming(symbols)) if named else kernel, offsets)
    return shared


def _offset(index: Index) -> Index:
    """The part of an index that is the same in all iterations."""
    return by_varying_part(index).get((), 0)


def _symbol(number: int, offset: Index) -> Symbol:
    return Symbol(f"offset{number}", 0 if nonnegative(offset) else None, hint(offset))


class _Naming(Rewriter):
    """Puts a symbol in place of the offset of each of some indices."""

    def __init__(self, symbols: Mapping[Index, Symbol]) -> None:
        super().__init__()
        self._symbols = symbols

    def index(self, index: Index) -> Index:
        rebuilt = super().index(index)
        return rebuilt - _offset(index) + self._symbols[index] if index in self._symbols else rebuilt
