"""Pointwise kernels with transposed operands. Those are turned tile by tile, so that every access is in sequence."""

from ...ir.arithmetic import minimum, substitute
from ...ir.expr import TRUE, Expr, Load
from ...ir.index import Index, Var, hint, stride_along
from ...ir.kernel import Kernel
from ...ir.statements import roots_of
from ...ir.traversal import lookups_in
from .body import Body
from .elementwise import elementwise
from .loops import Span, Tasks, loop, nested
from .operations import MEMORY_TYPE, from_memory

_HEIGHT, _WIDTH = 32, 64
_LEAST_SIDE = 8


def transposed_loads(kernel: Kernel) -> tuple[Var, list[Load]] | None:
    """The outer loop along which most loads run that jump in the inner one, and those loads."""
    rows = [var for var in kernel.parallel_axes if hint(var.extent) >= _LEAST_SIDE]
    if kernel.reduction_axes or len(rows) < 2 or rows[-1] is not kernel.parallel_axes[-1]:
        return None
    plain = (load for load in kernel.loads if load.mask is TRUE and not lookups_in(load.address))
    jumping = [load for load in plain if hint(stride_along(load.address, rows[-1]) or 0) >= _LEAST_SIDE]
    candidates = ((var, [load for load in jumping if stride_along(load.address, var) == 1]) for var in rows[:-1])
    var, loads = max(candidates, key=lambda candidate: len(candidate[1]))
    return (var, loads) if loads else None


def tiled(body: Body, down: Var, loads: list[Load]) -> Index:
    kernel = body.kernel
    *outer, across = (var for var in kernel.parallel_axes if var is not down)
    tasks, top, left = Tasks([*outer, down], _HEIGHT), Var("top", down.extent), Var("left", across.extent)
    with (
        tasks.spans(body) as (outside, spans),
        nested(body, outside, spans[:-1], roots_of(kernel.statements)) as bound,
        loop(body, Span(top, spans[-1].start, spans[-1].stop), _HEIGHT),
        loop(body, Span.whole(left), _WIDTH),
    ):
        rows = Span(down, top, minimum(top + _HEIGHT, spans[-1].stop))
        columns = Span(across, left, minimum(left + _WIDTH, across.extent))
        turned: dict[Expr, str] = {load: _turn(body, load, rows, columns) for load in loads}
        elementwise(body, bound, [rows, columns], kernel.statements, turned)
    return tasks.count


def _turn(body: Body, load: Load, rows: Span, columns: Span) -> str:
    """Copy the load's elements to a tile. Returns how the loops spell the current one there."""
    kind, name = MEMORY_TYPE[load.dtype], body.name("tile")
    corner = substitute(load.address, {rows.var: rows.start, columns.var: columns.start})
    numbers = (stride_along(load.address, columns.var) or 0, rows.stop - rows.start, columns.stop - columns.start)
    body.line(f"{kind} {name}[{_HEIGHT} * {_WIDTH}] __attribute__((aligned(64)));")
    body.declare(f"TURN({kind}, i{8 * load.dtype.itemsize}, {_WIDTH})")
    body.line(f"turn_{kind}({name}, &{body.element(load.value, corner, load)}, {', '.join(map(body.index, numbers))});")
    place = (rows.var - rows.start) * _WIDTH + columns.var - columns.start
    return from_memory(f"{name}[{body.index(place)}]", load.dtype)
