"""Letting a stencil or a shift write in place, by storing each row only after its neighbours have read it."""

from collections.abc import Mapping
from dataclasses import replace

from ..ir.arithmetic import bounds, less
from ..ir.index import Index, Mod, Var, atoms_of, hint, stride_along
from ..ir.kernel import Kernel
from ..ir.values import Value
from .accesses import Access, access_of, overlaps, races

_ROWS_PER_LAG = 8  # With fewer, the rows that are held back come to as much as a copy.


def with_lag(kernel: Kernel, home: Mapping[Value, Value]) -> Kernel | None:
    """The kernel with the lag that its writes in place need, or None if no small one will do."""
    in_place = [store for store in kernel.stores if home.get(store.result, store.result) is not store.result]
    pairs = ((store, load) for store in in_place for load in kernel.loads if home.get(load.value) is home[store.result])
    racing = [(store, load) for store, load in pairs if races(store, load, kernel.statements)]
    if not racing:
        return kernel
    if kernel.reduction_axes or kernel.partials or kernel.statements[0].scatters or not kernel.parallel_axes:
        return None
    axis, lag = kernel.parallel_axes[0], 0
    for store, load in racing:
        size = store.body.dtype.itemsize
        if load.dtype.itemsize != size:
            return None
        for address in store.addresses:
            if overlaps(access_of(load), [Access(store.result, address, size)]):
                if (rows := _rows_between(address, load.address, axis)) is None:
                    return None
                lag = max(lag, rows)
    if isinstance(axis.extent, int) and axis.extent < _ROWS_PER_LAG * (lag + 1):
        return None
    return replace(kernel, delayed=frozenset(store.result for store, _ in racing), lag=lag)


def _rows_between(stored: Index, loaded: Index, axis: Var) -> int | None:
    """How far apart around the circle of `axis` two iterations can be, if one loads what the other stores."""
    stride, turn = stride_along(stored, axis), 0
    if not stride or not less(0, stride):
        return None
    row: Index = axis
    for atom in atoms_of(loaded):
        if isinstance(atom, Mod) and atom.right == axis.extent:
            shifts = atom.left - axis, atom.left - axis - axis.extent
            if turns := [abs(shift) for shift in shifts if isinstance(shift, int)]:
                row, turn = atom, min(turns)
    written, read = bounds(stored - stride * axis), bounds(loaded - stride * row)
    if not written or not read:
        return None
    distances = written[1] - read[0], read[1] - written[0]
    rows = max(0, *map(hint, distances)) // max(hint(stride), 1)
    return turn + rows if all(less(distance, (rows + 1) * stride) for distance in distances) else None
