"""Lowering the peak of memory by making a library call later, as with a large layer's weight gradient."""

import itertools
from collections.abc import Mapping, Sequence

from ..ir.kernel import Kernel
from ..ir.program import ONEDNN_PRODUCT, Call, Node, Program, defined_by, used_by
from ..ir.values import Value

Work = Kernel | Call

_MOST_MOVES, _PLACES_TRIED, _LEAST_GAIN = 3, 4, 0.02
_NEVER_FAILING = ("aten.mm.default", "aten.bmm.default", "aten.convolution_backward.default", ONEDNN_PRODUCT)


def postpone_calls(steps: Sequence[Work], followers: Mapping[Work, Sequence[Work]], program: Program) -> list[Work]:
    """Moves library calls later where that lowers the peak of memory, but never past one of their `followers`."""
    order = list(steps)
    movable = [step for step in steps if isinstance(step, Call) and step.function in _NEVER_FAILING]
    if not movable:
        return order
    usage = _Usage(steps, program)
    peak, when = usage.peak(order)
    for _ in range(_MOST_MOVES):
        place = {step: number for number, step in enumerate(order)}
        latest = {call: min((place[each] for each in followers[call]), default=len(order)) - 1 for call in movable}
        idle = [call for call in movable if place[call] <= when < latest[call]]
        if not idle:
            break
        call = max(idle, key=usage.made_by)
        others = [step for step in order if step is not call]
        places = range(latest[call], when, -max((latest[call] - when) // _PLACES_TRIED, 1))
        trials = ([*others[:n], call, *others[n:]] for n in places)
        lowest, then, best = min(((*usage.peak(trial), trial) for trial in trials), key=lambda each: each[0])
        if lowest > peak * (1 - _LEAST_GAIN):
            break
        peak, when, order = lowest, then, best
    return order


class _Usage:
    """An estimate of live memory, before storage is assigned. A kernel is taken to reuse what it is last to read."""

    def __init__(self, steps: Sequence[Work], program: Program) -> None:
        self._made = {step: _values(step, defined=True) for step in steps}
        self._read = {step: _values(step, defined=False) for step in steps}
        self._donated, self._kept = program.donated, set(program.left_to_caller)
        self._sizes = {value: value.bytes_hint for made in (program.donated, *self._made.values()) for value in made}

    def made_by(self, step: Work) -> int:
        return sum(self._sizes[value] for value in self._made[step])

    def peak(self, order: Sequence[Work]) -> tuple[int, int]:
        """The most bytes that are alive at once, and at which step."""
        changes = [*map(self.made_by, order), 0]
        changes[0] += sum(self._sizes[value] for value in self._donated)
        freed: dict[Value, int] = {}
        for number, step in enumerate(order):
            freed.update(dict.fromkeys(self._made[step], number + 1))
            freed.update(dict.fromkeys(self._read[step], number + isinstance(step, Call)))
        for value, number in freed.items():
            changes[number] -= 0 if value in self._kept else self._sizes.get(value, 0)
        alive = list(itertools.accumulate(changes))
        return max(alive), alive.index(max(alive))


def _values(step: Work, *, defined: bool) -> list[Value]:
    nodes: Sequence[Node] = step.statements if isinstance(step, Kernel) else [step]
    return [item for node in nodes for item in (defined_by if defined else used_by)(node) if isinstance(item, Value)]
