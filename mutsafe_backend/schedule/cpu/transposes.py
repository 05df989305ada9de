"""Pointwise kernels with transposed operands. Those are turned tile by tile, so that every access is in sequence."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...ir.arithmetic import substitute
from ...ir.expr import HALF_TYPES, TRUE, Expr, Load, Op
from ...ir.index import Var, stride_along
from ...ir.kernel import Kernel
from ...ir.loops import Axis, Kind, Local, Loop, Read, Schedule, Transpose, loop, replaced
from ...ir.traversal import lookups_in
from ..rewriting import each_loop, strip_mined
from .tasks import outermost

HEIGHT, WIDTH = 32, 64
_LEAST_SIDE = 8
# Elements are moved as they lie in memory, and these types are wider in registers.
_RAW = {torch.bool: torch.uint8, **dict.fromkeys(HALF_TYPES, torch.int16)}


def transposed_loads(kernel: Kernel) -> tuple[Var, list[Load]] | None:
    """The outer loop along which most loads run that jump in the inner one, and those loads."""
    loops = [var for var in kernel.parallel_axes if kernel.typical(var.extent) >= _LEAST_SIDE]
    if kernel.reduction_axes or len(loops) < 2 or loops[-1] is not kernel.parallel_axes[-1]:
        return None
    plain = (load for load in kernel.loads if load.mask is TRUE and not lookups_in(load.address))
    jumping = [load for load in plain if kernel.typical(stride_along(load.address, loops[-1]) or 0) >= _LEAST_SIDE]
    candidates = ((var, [load for load in jumping if stride_along(load.address, var) == 1]) for var in loops[:-1])
    var, loads = max(candidates, key=lambda candidate: len(candidate[1]))
    return (var, loads) if loads else None


def interchange(down: Var, schedule: Schedule) -> Schedule:
    """Moves the loop `down` next to the innermost, which becomes a loop of its own that no task divides."""
    rows = outermost(schedule)
    *outer, across = rows.axes
    outer.sort(key=lambda axis: axis.var is down)
    return replace(schedule, body=(loop(Kind.PARALLEL, outer, loop(Kind.PARALLEL, across, *rows.body)),))


def stage_transposes(down: Var, loads: Sequence[Load], schedule: Schedule) -> Schedule:
    """Tiles `down` and the innermost loop, and takes `loads` from transposed copies of each tile."""

    def tiled(nest: Loop) -> list[Loop]:
        (*outer, tall), (inner,) = nest.axes, nest.body
        assert isinstance(inner, Loop)
        tops, rows = strip_mined(tall, "top", HEIGHT)
        lefts, columns = strip_mined(inner.axes[0], "left", WIDTH)
        copies, staged = staged_tiles(loads, rows, columns, HEIGHT)
        within = loop(Kind.PARALLEL, [rows, columns], *replaced(inner.body, staged))
        return [loop(Kind.PARALLEL, [*outer, tops, lefts], *copies, within)]

    return each_loop(schedule, tiled, over=down)


def staged_tiles(
    loads: Sequence[Load], down: Axis, across: Axis, height: int
) -> tuple[list[Transpose], dict[Expr, Expr]]:
    """What turns a tile of each load, which runs along `down`, and the element of that copy which stands for it."""
    copies: list[Transpose] = []
    staged: dict[Expr, Expr] = {}
    for load in loads:
        tile = Local(f"tile{len(copies)}", _RAW.get(load.dtype, load.dtype), size=height * WIDTH)
        first = substitute(load.address, {down.var: down.start, across.var: across.start})
        corner, stride = Load(load.value, first, TRUE, tile.dtype), stride_along(load.address, across.var) or 0
        copies.append(Transpose(tile, WIDTH, corner, stride, down.stop - down.start, across.stop - across.start))
        raw = Read(tile, (down.var - down.start) * WIDTH + across.var - across.start)
        staged[load] = Op("bitcast", (raw,), load.dtype) if load.dtype in HALF_TYPES else raw.to(load.dtype)
    return copies, staged
