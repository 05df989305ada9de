"""What the steps of a program pass to each other."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .index import Index, hint
from .layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """The immutable contents of a block of memory. It is defined once, at the addresses in `layout`.

    Address 0 of an input is its first element, wherever that lies in its storage.
    """

    name: str
    dtype: torch.dtype
    device: torch.device
    layout: Layout

    @property
    def bytes_hint(self) -> int:
        return hint(self.layout.numel) * self.dtype.itemsize

    def whole(self) -> View:
        return View(self, self.layout, self.dtype)

    @property
    def elements(self) -> View:
        """The view in which kernels load and store it."""
        return self.whole().as_real() if self.dtype.is_complex else self.whole()

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class View:
    """A tensor: a way to look at a value. `layout` counts in elements of `dtype`."""

    value: Value
    layout: Layout
    dtype: torch.dtype
    conjugated: bool = False
    negated: bool = False

    @property
    def sizes(self) -> tuple[Index, ...]:
        return self.layout.sizes

    @property
    def bytes_covered(self) -> Layout:
        """A normal form, which is the same whatever the dtype."""
        width, layout = self.dtype.itemsize, self.layout
        strides = (*(stride * width for stride in layout.strides), 1)
        return Layout((*layout.sizes, width), strides, layout.offset * width).footprint

    @property
    def ndim(self) -> int:
        return len(self.layout.sizes)

    @property
    def is_whole(self) -> bool:
        """Whether it covers exactly the elements of its value."""
        return self.dtype == self.value.dtype and self.layout.footprint == self.value.layout.footprint

    def as_real(self) -> View:
        """The memory of a complex view, with the real and the imaginary part along a last dimension."""
        strides = (*(2 * stride for stride in self.layout.strides), 1)
        return View(self.value, Layout((*self.sizes, 2), strides, 2 * self.layout.offset), self.dtype.to_real())


@dataclass(frozen=True, eq=False, repr=False)
class Host:
    """A Python object that only the launcher handles: a float, a generator, a sparse tensor, a subgraph."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Origin:
    """Where a step comes from: the operator's name, and the user's `file:line` with its text."""

    operator: str
    source: str

    def __str__(self) -> str:
        return f"{self.operator} at {self.source}"
