"""Times each step of a plan, through a second launcher that calls a stopwatch around it."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...codegen.emitter import Emitter
from ...codegen.launcher import build_launcher
from ...compat.operator_events import operator_events
from ...compat.profiler import named_range
from ...ir.plan import Batch, Invoke, Launch, Plan, Step, Work, buffers_of, work_in
from ...ir.printer import format_dtype
from ...ir.program import Call, External
from ...ir.values import View
from ..formatting import tensor_type
from ..record import Compilation
from ..sandbox.isolation import sandbox
from .clock import synchronized_clock
from .traffic import traffic_of

_RUNS = 5  # Their median leaves out the first, which finds the caches cold.
_RANGE = "mutsafe step "


@dataclass
class Reading:
    """What one step took over all calls of its graph. The tensors are those of the last call."""

    runs: int = 0
    seconds: float = 0
    bytes: int = 0
    reads: list[str] = field(default_factory=list)
    writes: list[str] = field(default_factory=list)
    inner_copies: list[list[int]] = field(default_factory=list)


class Stopwatch:
    """Stands in for a compiled graph. Each call is first timed in dry runs, whose writes go to copies."""

    def __init__(self, compilation: Compilation, emitter_for: Callable[[torch.device], Emitter]) -> None:
        self._compilation, self._work = compilation, compilation.plan.work
        self.readings: defaultdict[Work, Reading] = defaultdict(Reading)
        self._laps: defaultdict[Work, list[float]] = defaultdict(list)
        self.devices = {buffer.first.device for work in self._work for buffer in buffers_of(work)}
        self._range = contextlib.ExitStack()
        externals = compilation.launcher.externals
        plan = _with_markers(compilation.plan, *(External(len(externals) + place) for place in range(3)))
        markers = self._start, self._stop, self._describe
        self._marked = build_launcher(plan, [*externals, *markers], emitter_for, trusts_inputs=False).run
        self._sizes: dict[Work, int] = {}
        self.plain_seconds: float | None = None  # Once it is set, calls run plainly and add their time to it.

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        if self.plain_seconds is not None:
            began = synchronized_clock(self.devices)
            results = self._compilation.run(inputs)
            self.plain_seconds += synchronized_clock(self.devices) - began
            return results
        for _ in range(_RUNS):
            self._dry_run(inputs)
        for work, laps in self._laps.items():
            reading = self.readings[work]
            reading.runs += 1
            reading.seconds += statistics.median(laps)
            reading.bytes += self._sizes[work]
        if any(isinstance(work, Invoke) for work in self._work):
            self._find_inner_copies(inputs)
        self._laps.clear()
        return self._compilation.run(inputs)

    def _dry_run(self, inputs: Sequence[Any]) -> None:
        program = self._compilation.plan.program
        changing = {
            str(place): given.detach() if isinstance(given, Tensor) else given
            for place, (item, given) in enumerate(zip(program.inputs, inputs))
            if not isinstance(item, View) or item.value in program.obligations
        }
        with sandbox(changing) as box, torch.no_grad():
            self._marked([box.roots.get(str(place), given) for place, given in enumerate(inputs)])

    def _find_inner_copies(self, inputs: Sequence[Any]) -> None:
        """Notes the copies inside library calls, such as `contiguous` makes. Only torch's profiler sees those."""
        with operator_events() as events:
            self._dry_run(inputs)
        for event in events:
            if event.name.startswith(_RANGE):
                work = self._work[int(event.name.removeprefix(_RANGE))]
                self.readings[work].inner_copies = list(_copies_under(event)) if isinstance(work, Invoke) else []

    def _start(self, number: int) -> None:
        self._range.enter_context(named_range(f"{_RANGE}{number}"))
        self._began = synchronized_clock(self.devices)

    def _stop(self, number: int) -> None:
        elapsed = synchronized_clock(self.devices) - self._began
        self._laps[self._work[number]].append(elapsed)
        self._range.close()

    def _describe(self, number: int, size: int, *tensors: Sequence[tuple[torch.dtype, Sequence[int]]]) -> None:
        work = self._work[number]
        self._sizes[work], reading = size, self.readings[work]
        reading.reads, reading.writes = (
            [tensor_type(format_dtype(dtype), shape) for dtype, shape in group] for group in tensors
        )


def _with_markers(plan: Plan, start: External, stop: External, describe: External) -> Plan:
    """The plan with each launch alone in its batch, and each piece of work between calls of `start` and `stop`.

    `describe` follows with the work's traffic. The launcher evaluates its arguments, so dynamic sizes are exact.
    """
    numbers = {work: number for number, work in enumerate(plan.work)}

    def marked(work: Work) -> Iterator[Step]:
        def marker(function: External, *args: Any) -> Invoke:
            return Invoke(Call(function=function, args=(numbers[work], *args), origin=work.origin), {})

        reads, writes, size = traffic_of(work)
        yield marker(start)
        yield Batch((work,)) if isinstance(work, Launch) else work
        yield marker(stop)
        yield marker(describe, size, *([(view.dtype, view.sizes) for view in views] for views in (reads, writes)))

    steps: list[Step] = []
    for step in plan.steps:
        steps += [each for work in work_in(step) for each in marked(work)] or [step]
    return replace(plan, steps=tuple(steps))


def _copies_under(event: Any) -> Iterator[list[int]]:
    """The shapes of the tensors that are copied under one of the profiler's events. A scalar does not count."""
    for child in event.cpu_children:
        if child.name != "aten::copy_":
            yield from _copies_under(child)
        elif child.input_shapes[0]:
            yield child.input_shapes[0]
