"""Where a tensor's elements lie in its memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .arithmetic import divide, less, nonnegative
from .index import Index, Var, hint, product, total


def axes(sizes: Sequence[Index], prefix: str = "i") -> tuple[Index, ...]:
    """Coordinates that run over `sizes`: a loop variable for each dimension, and 0 where there is nothing to run."""
    return tuple(0 if size == 1 else Var(f"{prefix}{dim}", size) for dim, size in enumerate(sizes))


def loops_of(coordinates: Sequence[Index]) -> tuple[Var, ...]:
    return tuple(coordinate for coordinate in coordinates if isinstance(coordinate, Var))


def sorted_loops(loops: Iterable[Var]) -> tuple[Var, ...]:
    """The loops by name, for where their order means nothing. Equal reductions are then one expression."""
    return tuple(sorted(loops, key=repr))


def iterations(loops: Iterable[Var]) -> Index:
    return product(var.extent for var in loops)


@dataclass(frozen=True)
class Layout:
    """Sizes, strides and an offset, in elements. Strides are never negative."""

    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index = 0

    @staticmethod
    def contiguous(sizes: Sequence[Index]) -> Layout:
        return Layout(tuple(sizes), tuple(product(sizes[dim + 1 :]) for dim in range(len(sizes))))

    @staticmethod
    def over(loops: Iterable[Var]) -> Layout:
        """The contiguous layout with an element for each iteration of these loops."""
        return Layout.contiguous([var.extent for var in loops])

    @property
    def numel(self) -> Index:
        return product(self.sizes)

    @property
    def end(self) -> Index:
        """One past the last element's address, if there are any elements."""
        return self.address([size - 1 for size in self.sizes]) + 1

    def address(self, coordinates: Sequence[Index]) -> Index:
        return total((self.offset, *(c * stride for c, stride in zip(coordinates, self.strides, strict=True))))

    def dims_outermost_first(self) -> list[int]:
        dims = [dim for dim, size in enumerate(self.sizes) if size != 1]
        return sorted(dims, key=lambda dim: (-hint(self.strides[dim]), -hint(self.sizes[dim])))

    @functools.cached_property
    def footprint(self) -> Layout:
        """A normal form of the elements covered, whatever their order and shape."""
        sizes: list[Index] = []
        strides: list[Index] = []
        for dim in self.dims_outermost_first():
            size, stride = self.sizes[dim], self.strides[dim]
            if strides and strides[-1] == size * stride:
                size *= sizes.pop()
                strides.pop()
            sizes.append(size)
            strides.append(stride)
        return Layout(tuple(sizes), tuple(strides), self.offset)

    @property
    def is_contiguous(self) -> bool:
        """Whether its elements follow each other in the order of their coordinates."""
        steps = zip(self.sizes, self.strides, Layout.contiguous(self.sizes).strides)
        return all(size == 1 or stride == wanted for size, stride, wanted in steps)

    @property
    def is_channels_last(self) -> bool:
        """Whether it is contiguous once its second dimension is put last."""
        sizes, strides = ((each[0], *each[2:], each[1]) for each in (self.sizes, self.strides))
        return Layout(sizes, strides).is_contiguous

    @property
    def is_dense(self) -> bool:
        """Whether it covers [0, numel) exactly once."""
        return self.offset == 0 and self.footprint.strides in ((), (1,))

    @functools.cached_property
    def is_nested(self) -> bool:
        """Whether each stride steps over all smaller ones, so that no two elements share an address."""
        reach: Index = 0
        for size, stride in reversed(list(zip(self.footprint.sizes, self.footprint.strides))):
            if not less(reach, stride):
                return False
            reach += (size - 1) * stride
        return nonnegative(self.offset)

    def coordinates(self, address: Index) -> tuple[Index, ...]:
        """The inverse of `address`, for a nested layout with at least one element."""
        found: list[Index] = [0] * len(self.sizes)
        rest = address - self.offset
        for dim in self.dims_outermost_first():
            found[dim], rest = divide(rest, self.strides[dim])
        return tuple(found)

    def __repr__(self) -> str:
        offset = f" + {self.offset}" if self.offset != 0 else ""
        return f"{list(self.sizes)} by {list(self.strides)}{offset}"
