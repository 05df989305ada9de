"""Heavy pointwise work on rows that fill no whole vectors, such as 11 levels of depth: it runs across their ends.

What is not stepped through evenly, such as a broadcast operand, is first spread out over a tile of rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...ir.expr import Expr, work_of
from ...ir.index import Index, Var, stride_along
from ...ir.kernel import Kernel
from ...ir.loops import Assign, Axis, Declare, Kind, Local, Loop, Read, Schedule, loop, rewritten
from ...ir.traversal import Rewriter, lookups_in
from ..rewriting import each_loop, strip_mined
from .tasks import ENOUGH_TASKS
from .vectors import LANES

_TILE_ROWS = LANES  # So many rows of any length are a whole number of vectors.
_LONGEST_ROW, _WORK_PER_COPY = 63, 8


def spread_operands(kernel: Kernel) -> list[Expr]:
    """What would have to be spread out to run the two innermost loops as one, if that pays."""
    if kernel.reduction_axes or len(kernel.parallel_axes) < 2:
        return []
    outer, inner = kernel.parallel_axes[-2:]
    if not isinstance(inner.extent, int) or inner.extent > _LONGEST_ROW or inner.extent % LANES == 0:
        return []
    if kernel.typical(outer.extent) < ENOUGH_TASKS:  # Tasks would divide the inner loop.
        return []

    def is_even(index: Index) -> bool:
        step = None if lookups_in(index) else stride_along(index, inner)
        return step is not None and stride_along(index, outer) == step * inner.extent

    varying = [node for node in kernel.nodes if outer in node.loops or inner in node.loops]
    uneven = [node for node in varying if not all(map(is_even, node.indices()))]
    work = work_of(node for node in varying if inner in node.loops)
    pays = work >= _WORK_PER_COPY * len(uneven) and all(is_even(store.address) for store in kernel.stores)
    return uneven if pays else []


def flatten_rows(operands: Sequence[Expr], schedule: Schedule) -> Schedule:
    def flattened(nest: Loop) -> list[Loop]:
        *outer, rows, columns = nest.axes
        tops, down = strip_mined(rows, "top", _TILE_ROWS)
        top, flat = tops.var, Var("flat", _TILE_ROWS * columns.stop)
        place = (rows.var - top) * columns.stop + columns.var
        tiles = [Local(f"spread{n}", each.dtype, size=flat.extent) for n, each in enumerate(operands)]
        fill = Assign(tuple(Read(tile, place) for tile in tiles), tuple(operands))
        spread: dict[Expr, Expr] = {each: Read(tile, flat) for each, tile in zip(operands, tiles)}
        work = rewritten(nest.body, Rewriter({rows.var: top, columns.var: flat}, replace=spread))
        body = (
            *map(Declare, tiles),
            loop(Kind.PARALLEL, [down, columns], fill),
            loop(Kind.PARALLEL, Axis(flat, 0, (down.stop - top) * columns.stop), *work),
        )
        return [replace(nest, axes=(*outer, tops), body=body)]

    return each_loop(schedule, flattened, over=schedule.kernel.parallel_axes[-1])
