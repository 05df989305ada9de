"""Block sizes and warps: a heuristic, and the alternatives that autotuning tries."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from ...ir.expr import HALF_TYPES, SCORE_TILE, Reduce, Scan
from ...ir.index import leaves_of
from .nest import MatrixNest, Nest, accesses

VECTOR_BYTES = 16  # The widest load.
LEAST_SIDE = 16  # Of a block that is multiplied.
_WARP = 32
_MAX_WARPS = 16
_REGISTERS = 48 * 1024  # What one program's blocks may take of a multiprocessor's 64 Ki.
_LINE_BYTES = 128  # Memory is fetched most efficiently in contiguous pieces of this size.
_BUSY = 256  # Programs that keep a large GPU busy.
_INTERPRETED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Blocks:
    """The sides of a program's block, and the warps that share it."""

    rows: int
    columns: int  # 1 if the nest has none.
    warps: int


def lanes(nest: Nest) -> int:
    """The adjacent elements that a thread must hold for each of its accesses to be as wide as can be."""
    sizes = [access.dtype.itemsize for access in accesses(nest.kernel) if nest.axes[-1] in leaves_of(access.address)]
    return VECTOR_BYTES // min([*sizes, 4])


def choose(nest: Nest, rows: int, columns: int) -> Blocks:
    """Blocks for so many rows and columns. They change only when a size passes a power of two."""
    if isinstance(nest, MatrixNest):
        return _matrix_tile(nest, rows, columns)
    per_thread = max(lanes(nest), 8 if _registers_per_element(nest) <= 8 else 4)
    size = 4 * _WARP * per_thread
    if nest.is_flat:
        return Blocks(size, 1, 4)  # Whatever the length, so that tensors of all sizes can share a launch.
    block_rows, block_columns = (_tile if nest.tiled else _whole_rows)(nest, rows, columns, size)
    # Triton narrows its accesses until every thread has some, and on AMD's GPUs a warp has 64.
    block_rows = max(block_rows, 2 * _WARP * lanes(nest) // block_columns)
    elements = block_rows * block_columns
    # Several small programs on a multiprocessor hide each other's waits, so only a block that needs them gets 16 warps.
    most_warps = _MAX_WARPS if 2 * elements > _room(nest) else _MAX_WARPS // 2
    return Blocks(block_rows, block_columns, min(max(elements // (_WARP * per_thread), 1), most_warps))


def _matrix_tile(nest: MatrixNest, rows: int, columns: int) -> Blocks:
    """Attention takes all its features, or it would repeat its scores. A product is cut finely, for many programs."""
    height = score_side(nest)
    width = 128 if nest.kernel.statements[0].attends else min(max(columns // _BUSY, 32), 64)
    height, width = (max(power_above(min(pair)), LEAST_SIDE) for pair in ((rows, height), (columns, width)))
    return Blocks(height, width if nest.column else 1, 8 if width > 64 else 4)


def score_side(nest: Nest) -> int:
    """The side of a square of scores or sums. Float32 operands take far more registers than half precision."""
    return SCORE_TILE if any(load.dtype in HALF_TYPES for load in nest.kernel.loads) else SCORE_TILE // 2


def _tile(nest: Nest, rows: int, columns: int, size: int) -> tuple[int, int]:
    """A tile of about `size` elements."""
    height = _height(nest, rows)
    if nest.contiguous_rows or nest.run:
        # Transposing needs whole lines in both directions. Partials need many programs, so few columns for each.
        size *= 2
        width = max(_line(nest), size // height)
    elif nest.column and isinstance(nest.column.extent, int):
        width = max(columns & -columns, size // height)  # Leaves no ragged end.
    else:
        width = max(power_above(columns) // 4, _WARP, size // height)  # Leaves a short one.
    width = min(width, size, power_above(columns))
    return min(size // width, height), width


def _whole_rows(nest: Nest, rows: int, columns: int, size: int) -> tuple[int, int]:
    """A block that holds all the columns if the registers do, or else one to loop over them with."""
    # Where memory runs down the rows, a block needs a line of them. Otherwise they only fill the program.
    height, is_downward = _height(nest, rows), nest.contiguous_rows and not nest.contiguous_columns
    least_rows = min(_line(nest), height) if is_downward else 1
    room = _room(nest) // least_rows
    # With a multiprocessor to itself, a program must keep enough loads in flight to hide its own waits.
    boost = 2 if power_above(rows) // (nest.run or least_rows) <= _BUSY else 1
    width = power_above(columns)
    if width > room:
        width = max(min(4 * size // least_rows, power_above(room) // 4) * boost, 1)
    if nest.run:
        return max(least_rows, min(size * boost // width, height)), width
    return max(least_rows, min(size // width, height // _BUSY)), width


def alternatives(nest: Nest, chosen: Blocks) -> list[Blocks]:
    """`chosen`, then its neighbours that fit in registers."""
    rows, columns, warps = chosen.rows, chosen.columns, chosen.warps
    found = [
        chosen,
        Blocks(rows, columns, warps // 2),
        Blocks(rows, columns, warps * 2),
        Blocks(rows * 2, columns, warps),
        Blocks(rows * 2, columns, warps * 2),
        Blocks(rows // 2, columns, warps),
        Blocks(rows * 2, columns // 2, warps),
    ]
    if isinstance(nest, MatrixNest):
        found = [b for b in found if LEAST_SIDE <= b.rows <= SCORE_TILE and b.columns >= min(LEAST_SIDE, columns)]
    room = max(_room(nest), rows * columns)
    return [b for b in found if 0 < b.rows * b.columns <= room and 0 < b.warps <= _MAX_WARPS]


def for_interpreter(nest: Nest, rows: int, columns: int) -> Blocks:
    """Taller blocks for Triton's interpreter, which pays for each operation and hardly for its size."""
    chosen = choose(nest, rows, columns)
    if isinstance(nest, MatrixNest):
        return chosen
    height = _height(nest, rows)
    if nest.is_flat:
        height = max(height, chosen.rows)  # Short tensors still share a launch.
    return replace(chosen, rows=min(height, max(_INTERPRETED_ELEMENTS // chosen.columns, 1)))


def has_room_to_read_ahead(nest: Nest, width: int) -> bool:
    ahead = _registers(load.dtype for load in nest.streams)
    return 0 < ahead <= _REGISTERS // width - _registers_per_element(nest)


def _height(nest: Nest, rows: int) -> int:
    """The height of a block that covers all the rows that one program may take."""
    return power_above(min(rows, nest.run or rows))


def _line(nest: Nest) -> int:
    return _LINE_BYTES // VECTOR_BYTES * lanes(nest)


def _room(nest: Nest) -> int:
    """The largest block that does not spill."""
    return _REGISTERS // _registers_per_element(nest)


def _registers_per_element(nest: Nest) -> int:
    """An estimate of the registers that one element takes: all that is loaded or stored, and one for reducing."""
    kernel = nest.kernel
    held = [load.dtype for load in kernel.loads if nest.axes[-1] in load.loops]
    held += [store.body.dtype for store in kernel.stores if nest.axes[-1] in store.loops]
    held += [node.dtype for node in kernel.nodes if isinstance(node, Reduce | Scan)][:1]
    return max(_registers(held), 1)


def _registers(dtypes: Iterable[torch.dtype]) -> int:
    return sum(2 if dtype.itemsize == 8 else 1 for dtype in dtypes)


def power_above(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()
