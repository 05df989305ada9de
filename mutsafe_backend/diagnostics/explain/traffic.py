"""The tensors that a step reads and writes, and the bytes of them that it touches."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...ir.arithmetic import minimum
from ...ir.index import Index, product, total
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from ...ir.plan import Copy, Launch, Work
from ...ir.statements import Update
from ...ir.values import Value, View


class Traffic(NamedTuple):
    """`bytes` is the least that must cross the memory bus if nothing is cached: each element counts once each way."""

    reads: list[View]
    writes: list[View]
    bytes: Index


def traffic_of(step: Work) -> Traffic:
    if isinstance(step, Launch):
        return _of_kernel(step.kernel)
    if isinstance(step, Copy):
        reads = writes = [step.value.whole()]
    else:  # Which elements a library call touches is not known, so all count.
        operands = list(dict.fromkeys(item for item in step.call.operands if isinstance(item, View)))
        reads = [view for view in operands if view.value not in step.call.updates]
        writes = [view for view in operands if view.value in step.call.updates]
        writes += [each.item for each in step.call.returns if isinstance(each.item, View)]
    is_idle = not isinstance(step, Copy) and step.only_allocates
    return Traffic(reads, writes, 0 if is_idle else total(map(_size, (*reads, *writes))))


def _of_kernel(kernel: Kernel) -> Traffic:
    reads = [(load.value, iterations(load.loops) * load.dtype.itemsize) for load in kernel.loads]
    writes = [(store.result, iterations(store.loops) * store.body.dtype.itemsize) for store in kernel.stores]
    for store, (_, size) in zip(kernel.stores, writes):
        if isinstance(store, Update) and store.combiner:
            reads.append((store.destination, size))
    read, written = _by_tensor(reads), _by_tensor(writes)
    return Traffic(list(read), list(written), total([*read.values(), *written.values()]))


def _by_tensor(accesses: Iterable[tuple[Value, Index]]) -> dict[View, Index]:
    """The bytes of the accesses to each tensor. Those that overlap, as a stencil's do, count for its size at most."""
    sizes: defaultdict[View, list[Index]] = defaultdict(list)
    for value, size in accesses:
        sizes[value.whole()].append(size)
    return {view: minimum(total(parts), _size(view)) for view, parts in sizes.items()}


def _size(view: View) -> Index:
    """The bytes of a view's elements. A broadcast dimension adds none."""
    return product(size for size, stride in zip(view.sizes, view.layout.strides) if stride != 0) * view.dtype.itemsize
