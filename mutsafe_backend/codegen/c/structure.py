"""A key that is equal for kernels which do the same work on other tensors, as a network's layers do."""

from collections.abc import Hashable
from dataclasses import fields
from typing import Any

from ...ir.expr import Const, Expr
from ...ir.index import Symbolic
from ...ir.kernel import Kernel
from ...ir.traversal import lookups_in
from ...ir.values import Host, Value


def structure_of(kernel: Kernel) -> Hashable:
    """Every field of the kernel's expressions and statements but their origins, with numbers in place of names.

    An address that is looked up holds its own tensor, so kernels with such addresses seldom agree.
    """
    numbers: dict[Expr | Value | Host, int] = {}

    def part(item: Any) -> Hashable:
        if isinstance(item, tuple):
            return tuple(map(part, item))
        if isinstance(item, Symbolic):
            return item, *(part(lookup.source) for lookup in lookups_in(item))
        if isinstance(item, Const) or not isinstance(item, Expr | Value | Host):
            return item
        number = numbers.setdefault(item, len(numbers))
        return (number, item.dtype, item.layout) if isinstance(item, Value) else (number,)

    def whole(node: Any) -> Hashable:
        return type(node), *(part(getattr(node, field.name)) for field in fields(node) if field.name != "origins")

    nodes = tuple((part(node), whole(node)) for node in kernel.nodes if not isinstance(node, Const))
    delays = kernel.lag, *(store.result in kernel.delayed for store in kernel.stores)
    return kernel.parallel_axes, kernel.reduction_axes, nodes, tuple(map(whole, kernel.statements)), delays
