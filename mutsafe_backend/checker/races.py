"""Conflicts inside one step, whose accesses happen in no particular order."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir.expr import Expr, Load, Reduce
from ..ir.index import hint
from ..ir.kernel import Kernel
from ..ir.layout import Layout
from ..ir.plan import Buffer
from ..ir.statements import Partial, Store
from ..ir.traversal import postorder
from .accesses import Access
from .regions import injective, meet_within
from .rejection import Rejection
from .write_log import WriteLog


class Accesses(NamedTuple):
    """All that one launch reads, borrowed memory included, and all that it writes."""

    reads: Sequence[Access]
    writes: Sequence[Access]


def check_batch(launches: Sequence[Accesses]) -> None:
    """Reject a launch that may touch a byte which another launch of its batch writes."""
    if len(launches) == 1:
        return
    writer = {write: launch for launch in launches for write in launch.writes}
    logs: defaultdict[Buffer, WriteLog] = defaultdict(WriteLog)

    def check(verb: str, access: Access, launch: Accesses) -> None:
        for write in logs[access.buffer].overlapping(access) if access.buffer in logs else ():
            if writer[write] is not launch:
                raise Rejection(f"the {verb} of {access} races with the write of {write} in the same batch")

    # A log skips neighbouring writes together. Sorting by a hint only makes that quick, and proves nothing.
    for write in sorted(writer, key=lambda each: 0 if isinstance(each.elements, Layout) else hint(each.elements)):
        check("write", write, writer[write])
        logs[write.buffer].writes.append(write)
    for launch in launches:
        for read in launch.reads:
            check("read", read, launch)


def check_kernel(kernel: Kernel, reads: Mapping[Load, Access], writes: Mapping[Store, Access]) -> None:
    """Reject a kernel whose stores overlap, or in which one iteration may load what another stores."""
    stores: defaultdict[Buffer, list[Store]] = defaultdict(list)
    for store, write in writes.items():
        for earlier in stores[write.buffer]:
            if write.may_overlap(writes[earlier]):
                raise Rejection(f"the write of {write} races with the write of {writes[earlier]} in the same kernel")
        stores[write.buffer].append(store)
    per_column = _column_work(kernel)
    for load, read in reads.items():
        for store in stores[read.buffer]:
            reason = _crosses_iterations(kernel, load, store, load in per_column)
            if reason and read.may_overlap(write := writes[store]) and not _is_late(kernel, read, write, store):
                raise Rejection(f"the read of {read} races with the write of {write} in the same kernel: {reason}")


def check_updates(writes: Iterable[Access]) -> None:
    """Reject two values that one call updates in one buffer. Views of one value may overlap, as they do in eager."""
    first: dict[Buffer, Access] = {}
    for write in writes:
        if (rival := first.setdefault(write.buffer, write)).value is not write.value:
            raise Rejection(f"the write of {write} shares its buffer with the write of {rival} in the same step")


def check_apart(reads: Iterable[Access], writes: Iterable[Access]) -> None:
    """Reject a read that overlaps a write, where the step may make the two in either order."""
    written: defaultdict[Buffer, list[Access]] = defaultdict(list)
    for write in writes:
        written[write.buffer].append(write)
    for read in reads:
        if clobber := next(filter(read.may_overlap, written[read.buffer]), None):
            raise Rejection(f"the read of {read} races with the write of {clobber} in the same step")


def _crosses_iterations(kernel: Kernel, load: Load, store: Store, loaded_per_column: bool) -> str | None:
    """Why an iteration may load what another one stores, if it may."""
    if isinstance(store, Partial):
        return "partial results are not stored by the iteration that loads"
    if load.address not in store.addresses or load.dtype.itemsize != store.body.dtype.itemsize:
        return "they may overlap, at different addresses"
    stored_per_column = not set(store.loops).isdisjoint(kernel.reduction_axes)
    if not injective(store.address, (kernel.axes if stored_per_column else kernel.parallel_axes) + store.components):
        return "several iterations may have the same address"
    if loaded_per_column and not stored_per_column:
        return "every column loads the element that its row stores"
    return None


def _is_late(kernel: Kernel, read: Access, write: Access, store: Store) -> bool:
    """Whether the kernel's lag keeps `write` back until every iteration that would see it has made `read`."""
    is_pointwise = kernel.parallel_axes and not kernel.reduction_axes
    if store.result not in kernel.delayed or not is_pointwise or read.width != write.width:
        return False
    assert not isinstance(read.elements, Layout)
    return all(
        meet_within(read.elements, address, kernel.parallel_axes[0], kernel.lag)
        for address in store.addresses
        if read.may_overlap(replace(write, elements=address))
    )


def _column_work(kernel: Kernel) -> set[Expr]:
    """The expressions that every column needs, and which on a GPU each thread of a row evaluates for itself."""
    if not kernel.reduction_axes:
        return set()
    wide = (statement for statement in kernel.statements if not set(statement.axes) <= set(kernel.parallel_axes))
    roots = [root for statement in wide for root in statement.roots()]
    return set(postorder([*roots, *(node.body for node in kernel.nodes if isinstance(node, Reduce))]))
