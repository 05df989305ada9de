"""The operands of a micro-kernel: matrices that lie in memory as it needs them, and scratch for those that do not."""

from collections.abc import Container, Sequence

import torch

from ...ir.arithmetic import substitute
from ...ir.expr import HALF_TYPES, TRUE, Expr, Load, const, uncast
from ...ir.index import Index, Var, stride_along
from ...ir.layout import Layout
from ...ir.loops import Axis, Declare, Kind, Local, Loop, Matrix, Read, assign, loop, whole
from ...ir.traversal import lookups_in

WEIGHT_TYPES = (torch.float32, *HALF_TYPES, torch.int8)  # What a micro-kernel can widen as it loads.
_STACK_FLOATS = 1 << 13


def in_memory(
    element: Expr, down: Sequence[Var], across: Sequence[Var], types: Container[torch.dtype] = (torch.float32,)
) -> Matrix | None:
    """The matrix of `element` over two nests of loops, if that is a plain load of one of `types`, at even steps."""
    load = uncast(element)
    if not isinstance(load, Load) or load.mask is not TRUE or load.dtype not in types:
        return None
    loops = (*down, *across)
    strides = [_stride(load.address, nest) for nest in (down, across)]
    if strides[0] is None or strides[1] is None or any(at.source.loops & {*loops} for at in lookups_in(load.address)):
        return None
    corner = Load(load.value, substitute(load.address, dict.fromkeys(loops, 0)), TRUE, load.dtype)
    return Matrix(corner, (strides[0], strides[1]))


def _stride(address: Index, loops: Sequence[Var]) -> Index | None:
    """How far `address` moves from one iteration of a nest to the next, if that is always the same."""
    step = stride_along(address, loops[-1]) if loops else 0
    counts = Layout.over(loops).strides
    is_even = step is not None and all(stride_along(address, var) == step * n for var, n in zip(loops, counts))
    return step if is_even else None


class Scratch:
    """The float32 matrices of one thread. Their `declarations` go at the start of a schedule."""

    def __init__(self) -> None:
        self.declarations: list[Declare] = []

    def matrix(self, name: str, height: Index, width: Index) -> Matrix:
        size = height * width
        is_small = isinstance(size, int) and size <= _STACK_FLOATS
        local = Local(
            f"{name}{len(self.declarations)}", torch.float32, size=size + (not is_small), on_heap=not is_small
        )
        self.declarations.append(Declare(local))
        return Matrix(Read(local, 0), (width, 1))

    def filled(
        self, element: Expr, down: Sequence[Axis], across: Sequence[Axis], room: tuple[Index, Index] | None = None
    ) -> tuple[Matrix, Loop]:
        """A new matrix, and the loops that fill it with `element`. `room` bounds their lengths, if those vary."""
        sides = [Layout.contiguous([axis.stop - axis.start for axis in nest]) for nest in (down, across)]
        matrix = self.matrix("operand", *(room or [side.numel for side in sides]))
        place = (side.address([a.var - a.start for a in nest]) for side, nest in zip(sides, (down, across)))
        return matrix, loop(Kind.PARALLEL, [*down, *across], assign(matrix.at(*place), element))

    @staticmethod
    def cleared(matrix: Matrix, height: Index, width: Index) -> Loop:
        row, column = Var("clear_row", height), Var("clear_column", width)
        return loop(Kind.PARALLEL, whole([row, column]), assign(matrix.at(row, column), const(0, torch.float32)))
