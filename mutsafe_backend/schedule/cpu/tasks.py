"""Dividing a kernel's rows into numbered tasks, of which each thread takes a range."""

from dataclasses import replace

from ...ir.arithmetic import ceildiv, floordiv, maximum, minimum
from ...ir.expr import TRUE, Combiner, Expr, below
from ...ir.index import Index, Symbol, Var, hint, stride_along
from ...ir.layout import iterations
from ...ir.loops import (
    BEGIN,
    END,
    Axis,
    Bind,
    Instruction,
    Kind,
    Loop,
    Perform,
    Schedule,
    loop,
    transform,
    when,
    whole,
)
from ...ir.statements import Partial, Update
from ...ir.traversal import lookups_in
from ..rewriting import digits

GRAIN = 64  # Threads split a vector loop at multiples of this: whole cache lines, even of bytes.
ENOUGH_TASKS = 64
_WIDE_SLICE = 16


def outermost(schedule: Schedule) -> Loop:
    """The loop over the rows, as long as no rewrite has split it."""
    rows = schedule.body[-1]
    assert isinstance(rows, Loop)
    return rows


def name_length(schedule: Schedule) -> Schedule:
    """Makes the length of a lone loop an argument, so that tensors of all sizes share the code."""
    rows = outermost(schedule)
    if len(rows.axes) != 1:
        return schedule
    (axis,) = rows.axes
    length = Symbol("length", 0, hint(axis.stop))
    body = (replace(rows, axes=(replace(axis, stop=length),)),)
    return replace(schedule, body=body, integers={**schedule.integers, length: axis.stop})


def split_tasks(grain: int, schedule: Schedule) -> Schedule:
    """Flattens enough outer loops into tasks. If that takes all, a task is `grain` steps of the innermost."""
    rows = outermost(schedule)
    loops = [axis.var for axis in rows.axes]
    if not loops:
        return schedule
    counts = (schedule.kernel.typical(iterations(loops[:depth])) for depth in range(1, len(loops)))
    depth = next((depth for depth, count in enumerate(counts, 1) if count >= ENOUGH_TASKS), len(loops))
    outer, split, inner = loops[: depth - 1], rows.axes[depth - 1], rows.axes[depth:]
    grain = 1 if inner else grain
    each, number = ceildiv(split.var.extent, grain), Var("outer", iterations(outer))
    first, last = (maximum(BEGIN - number * each, 0), END - number * each) if outer else (BEGIN, END)
    start, stop = Symbol("start", 0, 0), Symbol("stop", 0, 1)
    body: list[Instruction] = [
        Bind(start, first * grain),
        Bind(stop, minimum(last * grain, split.stop)),
        replace(rows, axes=(Axis(split.var, start, stop), *inner)),
    ]
    if outer:
        numbers = Axis(number, floordiv(BEGIN, each), floordiv(END - 1, each) + 1)
        body = [loop(Kind.SEQUENTIAL, numbers, *_decoded(number, outer), *body)]
    return replace(schedule, body=(*schedule.body[:-1], *body), tasks=iterations(outer) * each)


def split_runs(schedule: Schedule) -> Schedule:
    """Makes a task of each run of rows. It clears its partial results, and its rows then combine into them."""
    kernel = schedule.kernel
    length, count = kernel.partials[0].run, iterations(kernel.parallel_axes)
    run, row = Var("run", kernel.partials[0].result.layout.sizes[0]), Var("row", count)

    def in_memory(each: Partial, body: Expr, combiner: Combiner | None) -> Update:
        address = each.address + run * each.result.layout.strides[0]
        shared = {name: getattr(each, name) for name in ("result", "loops", "origins")}
        return Update(address=address, body=body, combiner=combiner, destination=each.result, **shared)

    def combining(node: Instruction) -> list[Perform] | None:
        if not isinstance(node, Perform):
            return None
        return [
            Perform(tuple(in_memory(s, s.body, s.combiner) if isinstance(s, Partial) else s for s in node.statements))
        ]

    def cleared(each: Partial) -> Loop:
        cell = Var("cell", each.result.layout.strides[0])
        start = in_memory(replace(each, address=cell), each.neutral, None)
        return loop(Kind.PARALLEL, whole([cell]), Perform((start,)))

    clear = map(cleared, {each.result: each for each in kernel.partials}.values())
    rows = Axis(row, run * length, minimum((run + 1) * length, count))
    work = loop(Kind.SEQUENTIAL, rows, *_decoded(row, list(kernel.parallel_axes)), *outermost(schedule).body)
    runs = loop(Kind.SEQUENTIAL, Axis(run, BEGIN, END), *clear, *transform([work], combining))
    return replace(schedule, body=(*schedule.body[:-1], runs), tasks=run.extent)


def partition_scatter(schedule: Schedule) -> Schedule:
    """Keeps the writes to one address on one thread and in order, so sums are deterministic and need no atomics."""
    (update,), rows = schedule.kernel.statements, outermost(schedule)
    assert isinstance(update, Update)
    separating = [axis for axis in rows.axes if stride_along(update.address, axis.var) not in (0, None)]
    outer = list(rows.axes)
    inner = [outer.pop()] if outer and outer[-1] in separating else []
    slices = [at for axis in inner for at in lookups_in(update.address) if axis.var not in at.source.loops]
    width = schedule.kernel.typical(inner[0].stop) if inner else 0
    tasks: Index = 1
    is_ours: Expr = TRUE
    if outer and outer[0] in separating:
        tasks, outer[0] = outer[0].stop, Axis(outer[0].var, BEGIN, END)
    elif width >= ENOUGH_TASKS * GRAIN:
        # Each thread takes a part of every slice, so even a single index keeps them all busy.
        (axis,) = inner
        tasks, inner = ceildiv(axis.stop, GRAIN), [Axis(axis.var, BEGIN * GRAIN, minimum(END * GRAIN, axis.stop))]
    elif slices and width >= _WIDE_SLICE:
        # Each thread sees all indices, and takes those in its range.
        tasks, is_ours = slices[0].extent, ~below(slices[0], BEGIN) & below(slices[0], END)
    writes = loop(Kind.PARALLEL, inner, *rows.body)
    body = loop(Kind.SEQUENTIAL, outer, *when(is_ours, writes))
    return replace(schedule, body=(body,), tasks=tasks)


def _decoded(number: Var, loops: list[Var]) -> list[Bind]:
    return [Bind(var, digit) for var, digit in digits(number, loops).items()]
