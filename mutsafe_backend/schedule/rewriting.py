"""Applying rewrites to a schedule, and what writing one takes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ..ir.arithmetic import floordiv, mod
from ..ir.index import Index, Var
from ..ir.layout import iterations
from ..ir.loops import Instruction, Kind, Loop, Schedule, transform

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


def digits(number: Index, loops: Sequence[Var]) -> dict[Var, Index]:
    """Each of `loops` in terms of `number`, which counts their iterations."""
    if iterations(loops) == 0:
        return dict.fromkeys(loops, number)
    quotients = (floordiv(number, iterations(loops[depth + 1 :])) for depth in range(len(loops)))
    return {var: quotient if var is loops[0] else mod(quotient, var.extent) for var, quotient in zip(loops, quotients)}
