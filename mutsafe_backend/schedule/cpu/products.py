"""Matrix products with few rows: the large operand is streamed once, through a micro-kernel, for all of those rows."""

from dataclasses import dataclass, replace

from ...ir.arithmetic import minimum
from ...ir.expr import Expr
from ...ir.index import Var, hint, stride_along
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from ...ir.loops import (
    Accumulate,
    Axis,
    Instruction,
    Kind,
    Loop,
    Multiply,
    Perform,
    Schedule,
    loop,
    replaced,
    walk,
    whole,
)
from ...ir.traversal import loads_in
from ..rewriting import each_loop, iteration_number, loops_in, strip_mined
from .matrices import WEIGHT_TYPES, Scratch, in_memory
from .tasks import outermost

_MOST_ROWS = 64
_PANEL = 4  # The columns that the micro-kernel takes at once, where they are contiguous along the summed axes.
_NARROW_TILE, _DEPTH = 256, 16
_WIDE_TILE = 2048  # Columns for one or two rows. More rows get fewer, so that their sums stay in the cache.


@dataclass(frozen=True)
class Contraction:
    """The roles of a kernel's axes in its products. Parallel axes with no role are loops around them."""

    rows: tuple[Var, ...]  # Only the small operands move along these.
    column: Var  # Only the large operands move along this one.
    summed: tuple[Var, ...]
    is_across: bool  # Whether the large operands are contiguous along the column, and not along the sum.

    @property
    def grain(self) -> int:
        """The columns that a thread takes at the least."""
        return 64 if self.is_across else 16


def contraction_of(kernel: Kernel) -> Contraction | None:
    """None if the kernel has no products, or simplifying has left them without a column. They are sums like others."""
    if not (factors := kernel.factors):
        return None
    small, large = map(loops_in, factors)
    columns = [var for var in kernel.parallel_axes if var in large - small]
    if not columns:
        return None
    rows: list[Var] = []
    for var in reversed(kernel.parallel_axes):
        if var not in large and hint(iterations([var, *rows])) <= _MOST_ROWS:
            rows.insert(0, var)
    loads = loads_in(factors[1])

    def contiguity(var: Var) -> tuple[int, bool]:
        """The elements that lie in sequence along `var`, so that a weight counts for more than its scales."""
        is_long = hint(var.extent) >= 16
        along = (load for load in loads if stride_along(load.address, var) in (1, -1))
        return is_long * sum(hint(iterations(load.loops)) for load in along), is_long

    column = max(reversed(columns), key=contiguity)
    along = max(reversed(kernel.reduction_axes), key=contiguity)
    is_across = contiguity(column)[0] > contiguity(along)[0]
    summed = sorted(kernel.reduction_axes, key=lambda var: var is along and not is_across)
    return Contraction(tuple(rows), column, tuple(summed), is_across)


def sink_rows(roles: Contraction, schedule: Schedule) -> Schedule:
    """Moves the loops over the few rows inside that over the columns, where no task divides them."""
    nest = outermost(schedule)
    outer = [axis.var for axis in nest.axes if axis.var not in (*roles.rows, roles.column)]
    rows = loop(Kind.PARALLEL, whole(roles.rows), *nest.body)
    return replace(schedule, body=(loop(Kind.PARALLEL, whole([*outer, roles.column]), rows),))


def multiply_in_tiles(roles: Contraction, schedule: Schedule) -> Schedule:
    """Has a micro-kernel sum the products for a tile of columns. A vector loop then performs the statements."""
    steps = [node for node in walk(schedule.body) if isinstance(node, Accumulate)]
    scratch, height = Scratch(), iterations(roles.rows)
    width = _WIDE_TILE >> min(hint(height) // 3, 2) if roles.is_across else _NARROW_TILE
    once: list[Instruction] = []
    for_each_matrix: list[Instruction] = []
    smalls = {}
    for small in dict.fromkeys(step.terms[0].operands()[0] for step in steps):
        found = in_memory(small, roles.rows, roles.summed)
        if found is None or (found.strides[1] != 1 and not roles.is_across):
            found, filling = scratch.filled(small, whole(roles.rows), whole(roles.summed))
            (once if small.loops <= {*roles.rows, *roles.summed} else for_each_matrix).append(filling)
        smalls[small] = found

    def tiled(nest: Loop) -> list[Loop]:
        *outer, columns = nest.axes
        tiles, tile = strip_mined(columns, "tile", width)
        first = tile.start
        body: list[Instruction] = []
        totals: dict[Expr, Expr] = {}
        for step in steps:
            small, large = step.terms[0].operands()
            sums = scratch.matrix("sums", height, width)
            totals[step.state[0]] = sums.at(iteration_number(roles.rows), columns.var - first)
            product = Multiply(sums, smalls[small], sums, (height, tile.stop - first, iterations(roles.summed)))
            body += [scratch.cleared(sums, height, tile.stop - first)] if roles.is_across else []
            body.append(_streamed(product, large, tile, roles, scratch))
        statements = replaced((node for node in walk(nest.body) if isinstance(node, Perform)), totals)
        body.append(loop(Kind.PARALLEL, [*whole(roles.rows), tile], *statements))
        return [loop(Kind.PARALLEL, outer, *for_each_matrix, loop(Kind.PARALLEL, tiles, *body))]

    schedule = each_loop(schedule, tiled, over=roles.column)
    return replace(schedule, body=(*scratch.declarations, *once, *schedule.body))


def _streamed(product: Multiply, large: Expr, tile: Axis, roles: Contraction, scratch: Scratch) -> Instruction:
    """`product` with its large operand: where that lies, or else computed in pieces that stay in the cache."""
    height, _, depth = product.sizes
    found = in_memory(large, [tile.var], roles.summed, WEIGHT_TYPES)
    if found and found.strides[0 if roles.is_across else 1] == 1:
        return _in_bands(replace(product, right=found.moved(tile.start, 0), adds=roles.is_across))
    step = _NARROW_TILE if roles.is_across else _PANEL
    panels, panel = strip_mined(tile, "panel", step)
    left = panel.start
    product = replace(product, result=product.result.moved(0, left - tile.start))
    if not roles.is_across:
        piece, filling = scratch.filled(large, [panel], whole(roles.summed), (step, depth))
        part = replace(product, right=piece, sizes=(height, panel.stop - left, depth))
        return loop(Kind.SEQUENTIAL, panels, filling, part)
    *outer, last = roles.summed
    tops, terms = strip_mined(Axis(last, 0, last.extent), "top", _DEPTH)
    top = terms.start
    piece, filling = scratch.filled(large, [terms], [panel], (_DEPTH, step))
    small = product.left.moved(0, iteration_number(outer) * last.extent + top)
    part = Multiply(product.result, small, piece.transposed, (height, panel.stop - left, terms.stop - top), adds=True)
    return loop(Kind.SEQUENTIAL, [*whole(outer), tops, panels], filling, part)


def _in_bands(product: Multiply) -> Instruction:
    """`product` for a few rows at a time, since a call may have far more of them than the trace had."""
    height, width, depth = product.sizes
    if isinstance(height, int):
        return product
    top = Var("band", height)
    sizes = (minimum(_MOST_ROWS, height - top), width, depth)
    band = replace(product, result=product.result.moved(top, 0), left=product.left.moved(top, 0), sizes=sizes)
    return loop(Kind.SEQUENTIAL, Axis(top, 0, height, _MOST_ROWS), band)
