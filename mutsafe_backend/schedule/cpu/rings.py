"""Delayed stores: each thread computes into a ring of rows, and copies a row out once its neighbours are done.

Other threads read the rows at both ends of a thread's range. Those wait for the epilogue, when all have finished.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...ir.arithmetic import ceildiv, minimum, mod
from ...ir.expr import TRUE, Expr, below, where
from ...ir.index import Index, Var
from ...ir.layout import Layout, iterations
from ...ir.loops import (
    BEGIN,
    END,
    Assign,
    Axis,
    Bind,
    Body,
    Declare,
    Epilogue,
    Instruction,
    Kind,
    Local,
    Perform,
    Read,
    Schedule,
    loop,
    when,
)
from ...ir.statements import Store, Update
from .tasks import outermost

_BLOCK = 512  # Elements that make a task, if rows are shorter.
_LEAST_TASKS = 32


def delay_stores(schedule: Schedule) -> Schedule:
    """Makes a task of each block of rows, and passes the delayed stores through a ring of such blocks."""
    kernel, rows = schedule.kernel, outermost(schedule)
    (first, *inner), (perform,) = rows.axes, rows.body
    assert isinstance(perform, Perform)
    height = _BLOCK // max(kernel.typical(iterations(kernel.parallel_axes[1:])), 1)
    height = max(min(height, first.stop // _LEAST_TASKS) if isinstance(first.stop, int) else height, 1)
    # The last block may be short, so going around the circle can take one block more.
    lag = -(-kernel.lag // height) + (height > 1 and kernel.lag > 0)
    block, slot, top = Var("block", ceildiv(first.stop, height)), Var("slot", 2 * lag + 1), Var("top", first.stop)
    delayed = [each for each in perform.statements if isinstance(each, Store) and each.result in kernel.delayed]
    layout = Layout.contiguous([slot.extent, height, *(axis.stop for axis in inner)])
    place = layout.address([slot, first.var - top, *(axis.var for axis in inner)])
    slots = [
        Read(Local(f"ring{n}", s.body.dtype, size=layout.numel, on_heap=True), place) for n, s in enumerate(delayed)
    ]

    def over(number: Index, body: Sequence[Instruction]) -> Body:
        """The loops of one block. A thread's first blocks keep their slots, and the later ones take turns."""
        count = number - BEGIN
        binds = Bind(slot, minimum(count, lag + mod(count - lag, lag + 1))), Bind(top, number * height)
        down = Axis(first.var, top, top + 1 if height == 1 else minimum(top + height, first.stop))
        return (*binds, loop(Kind.PARALLEL, [down, *inner], *body))

    others = Perform(tuple(each for each in perform.statements if each not in delayed))
    compute = [Assign(tuple(slots), tuple(map(_contents, delayed))), others]
    flush = [Perform(tuple(map(_storing, delayed, slots)))]
    blocks, is_inner = Axis(block, BEGIN, END), ~below(block - BEGIN, 2 * lag)
    work = loop(Kind.SEQUENTIAL, blocks, *over(block, compute), *when(is_inner, *over(block - lag, flush)))
    is_outer = below(block - BEGIN, lag) | ~below(block, END - lag)
    epilogue = Epilogue(body=(loop(Kind.SEQUENTIAL, blocks, *when(is_outer, *over(block, flush))),))
    return replace(schedule, body=(*(Declare(each.local) for each in slots), work, epilogue), tasks=block.extent)


def _contents(store: Store) -> Expr:
    """What the element holds after the store."""
    if not isinstance(store, Update):
        return store.body
    return where(store.mask, store.body, store.element)


def _storing(store: Store, body: Expr) -> Store:
    return replace(store, body=body, mask=TRUE) if isinstance(store, Update) else replace(store, body=body)
