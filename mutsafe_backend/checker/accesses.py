"""The reads and writes that a step makes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from ..ir.expr import Expr, Load
from ..ir.index import Index, Lookup, Var, leaves_of
from ..ir.kernel import Kernel
from ..ir.layout import Layout, axes
from ..ir.plan import Buffer, Placement
from ..ir.statements import Partial, Store
from ..ir.traversal import postorder
from ..ir.values import Host, Origin, Value, View
from .regions import Region, disjoint, region_of
from .rejection import Rejection, cite


@dataclass(frozen=True, eq=False)
class Access:
    """Elements of `value` in `buffer`, each `width` bytes wide. Masks are ignored, which only adds elements."""

    value: Value
    buffer: Buffer
    elements: Index | Layout
    width: int
    origin: Origin
    borrower: Value | Host | None = None  # Set if it is read only because this borrows it.

    @functools.cached_property
    def region(self) -> Region:
        where = self.elements
        return region_of(where.address(axes(where.sizes)) if isinstance(where, Layout) else where, self.width)

    @property
    def is_empty(self) -> bool:
        if isinstance(self.elements, Layout):
            return 0 in self.elements.sizes
        return any(isinstance(leaf, Var | Lookup) and leaf.extent == 0 for leaf in leaves_of(self.elements))

    def may_overlap(self, other: Access) -> bool:
        return self.buffer is other.buffer and not (
            self.is_empty or other.is_empty or disjoint(self.region, other.region)
        )

    def __str__(self) -> str:
        part = f"all of {self.value}" if self.elements == self.value.layout else f"{self.value} at {self.elements}"
        loan = f", which {self.borrower} borrows," if self.borrower else ""
        return f"{part} in {self.buffer}{loan} by {cite(self.origin)}"


def buffer_of(value: Value, memory: Placement, origin: Origin) -> Buffer:
    if value not in memory:
        raise Rejection(f"{value} is given no buffer for {cite(origin)}")
    return memory[value]


def whole_access(value: Value, buffer: Buffer, origin: Origin) -> Access:
    return Access(value, buffer, value.layout, value.dtype.itemsize, origin)


def view_access(view: View, memory: Placement, origin: Origin) -> Access:
    return Access(view.value, buffer_of(view.value, memory, origin), view.layout, view.dtype.itemsize, origin)


def store_access(store: Store, memory: Placement) -> Access:
    buffer = buffer_of(store.result, memory, store.origin)
    if isinstance(store, Partial):
        return whole_access(store.result, buffer, store.origin)
    return Access(store.result, buffer, store.address, store.body.dtype.itemsize, store.origin)


def load_accesses(kernel: Kernel, memory: Placement) -> Iterator[tuple[Load, Access]]:
    """Every load once, those in masks and lookups included, in the name of the first statement that needs it."""
    seen: set[Expr] = set()
    for statement in kernel.statements:
        origin = statement.origin
        for node in postorder(statement.roots(), seen):
            seen.add(node)
            if isinstance(node, Load):
                buffer = buffer_of(node.value, memory, origin)
                yield node, Access(node.value, buffer, node.address, node.dtype.itemsize, origin)
