"""Applying rewrites to a schedule, and what writing one takes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ..ir.arithmetic import floordiv, minimum, mod
from ..ir.expr import Expr
from ..ir.index import Index, Var
from ..ir.layout import Layout, iterations
from ..ir.loops import Axis, Instruction, Kind, Loop, Schedule, transform

Rewrite: TypeAlias = Callable[[Schedule], Schedule]
# Is told the name and the result of each rewrite that changed something.
Trace: TypeAlias = Callable[[str, Schedule], None]


def apply_rewrites(schedule: Schedule, rewrites: Iterable[Rewrite], trace: Trace | None) -> Schedule:
    if trace:
        trace("plain_loops", schedule)
    for rewrite in rewrites:
        before, schedule = schedule, rewrite(schedule)
        if trace and schedule != before:
            trace(getattr(rewrite, "func", rewrite).__name__, schedule)
    return schedule


def each_loop(
    schedule: Schedule, rule: Callable[[Loop], Iterable[Instruction] | None], *kinds: Kind, over: Var | None = None
) -> Schedule:
    """Replaces by what `rule` makes of them the loops of these `kinds`, or those whose last axis is `over`."""

    def matching(node: Instruction) -> Iterable[Instruction] | None:
        if not isinstance(node, Loop) or not node.axes:
            return None
        return rule(node) if node.kind in kinds or node.axes[-1].var is over else None

    return replace(schedule, body=transform(schedule.body, matching))


def strip_mined(axis: Axis, name: str, size: int) -> tuple[Axis, Axis]:
    """`axis` in tiles of `size`: the loop over their starts, whose variable gets `name`, and the loop within one."""
    first = Var(name, axis.var.extent)
    return Axis(first, axis.start, axis.stop, size), Axis(axis.var, first, minimum(first + size, axis.stop))


def loops_in(exprs: Iterable[Expr]) -> set[Var]:
    return {var for expr in exprs for var in expr.loops}


def iteration_number(loops: Sequence[Var]) -> Index:
    """The index that counts the iterations of a nest. `digits` is its inverse."""
    return Layout.contiguous([var.extent for var in loops]).address(loops)


def digits(number: Index, loops: Sequence[Var]) -> dict[Var, Index]:
    """Each of `loops` in terms of `number`, which counts their iterations."""
    if iterations(loops) == 0:
        return dict.fromkeys(loops, number)
    quotients = (floordiv(number, iterations(loops[depth + 1 :])) for depth in range(len(loops)))
    return {var: quotient if var is loops[0] else mod(quotient, var.extent) for var, quotient in zip(loops, quotients)}
