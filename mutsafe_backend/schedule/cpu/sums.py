"""Sums of floats: accurate by a wider total, and fast by adding groups of terms in registers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from ...ir.expr import Expr, Negative, const, work_of
from ...ir.index import Var
from ...ir.loops import (
    Accumulate,
    Axis,
    Body,
    Declare,
    Instruction,
    Kind,
    Local,
    Read,
    Schedule,
    loop,
    replaced,
    transform,
    walk,
)
from ...ir.traversal import postorder

GROUP = 8  # Terms of a cheap sum that are added in registers, before anything is stored.
_CHEAP_WORK = 8


def widen_sums(schedule: Schedule) -> Schedule:
    """Keeps the totals of float32 sums in float64. Their terms, and groups of those, stay float32."""
    steps = (node for node in walk(schedule.body) if isinstance(node, Accumulate) and not node.is_scan)
    narrow = (s for step in steps if step.monoid in ("add", "softmax") for s in step.state if s.dtype == torch.float32)
    wide = {state.local: Read(replace(state.local, dtype=torch.float64), 0) for state in narrow}

    def declared(node: Instruction) -> list[Declare] | None:
        if isinstance(node, Declare) and node.initial and node.local in wide:
            return [Declare(wide[node.local].local, const(node.initial.number, torch.float64))]
        return None

    return replace(schedule, body=relocated(transform(schedule.body, declared), wide))


def relocated(body: Iterable[Instruction], places: Mapping[Local, Read]) -> Body:
    """`body` with the state that some locals held kept in other places."""

    def moved(node: Instruction) -> list[Accumulate] | None:
        if not isinstance(node, Accumulate):
            return None
        return [replace(node, state=tuple(places.get(part.local, part) for part in node.state))]

    return replaced(transform(body, moved), {Read(old, 0): new.to(old.dtype) for old, new in places.items()})


def are_cheap_sums(steps: Sequence[Accumulate], loops: Sequence[Var]) -> bool:
    """Whether these are float sums whose terms cost little more than to store them, so that unrolling pays.

    `loops` are those that the terms are computed in. One with a test of its position is peeled instead.
    """
    nodes = [node for node in postorder(step.terms[0] for step in steps) if not node.loops.isdisjoint(loops)]
    are_sums = all(step.monoid == "add" and step.terms[0].dtype.is_floating_point for step in steps)
    return are_sums and work_of(nodes) <= _CHEAP_WORK and not any(isinstance(node, Negative) for node in nodes)


def add_group(terms: Sequence[Expr], members: Axis, *others: Instruction) -> tuple[list[Instruction], list[Read]]:
    """Instructions that sum each of `terms` over an unrolled loop, and the sums. `others` run for each member too."""
    sums = [Read(Local(f"group{n}", term.dtype), 0) for n, term in enumerate(terms)]
    zeros = (Declare(each.local, const(-0.0, each.dtype)) for each in sums)  # Unlike 0.0, it costs no addition.
    additions = (Accumulate("add", (each,), (term,)) for each, term in zip(sums, terms))
    return [*zeros, loop(Kind.UNROLLED, members, *others, *additions)], sums
