"""`report.profile()`: the time of each step, beside the bytes that it moves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...codegen.targets import Targets
from ...compat.dynamo_frames import frames_traced
from ...frontend.aot_graph import BoxedFunction
from ...ir.plan import buffers_of
from ...options import Options
from ..record import Compilation
from ..sandbox.observation import observe
from .clock import copy_bandwidth, synchronized_clock
from .findings import Timing
from .plan_summary import numbered_work
from .stopwatch import Stopwatch


class Profiler:
    """Puts a stopwatch in front of each compiled graph, and reads them all afterwards."""

    def __init__(self, options: Options) -> None:
        self._emitter_for = Targets(options).emitter
        self._stopwatches: dict[int, Stopwatch] = {}

    def intercept(self, compilation: Compilation) -> BoxedFunction:
        if compilation.aot_graph.kind == "subgraph":  # Its time is part of the step that runs it.
            return compilation.run
        stopwatch = self._stopwatches[id(compilation)] = Stopwatch(compilation, self._emitter_for)
        return stopwatch

    def timings(self, halves: Sequence[Compilation]) -> list[Timing]:
        """The steps that ran, slowest first. `halves` has the graphs in the order of the report."""
        found = (timing for half, each in enumerate(halves) for timing in self._timings(half, each))
        return sorted(found, key=lambda timing: -timing.seconds)

    def seconds_outside(self, function: Callable[..., Any], inputs: Mapping[str, Any]) -> float | None:
        """What one more call spends outside its compiled graphs. None if it raises, or if Dynamo traces again."""
        stopwatches, traced, laps = list(self._stopwatches.values()), frames_traced(), []
        devices = {device for each in stopwatches for device in each.devices}
        for each in stopwatches:
            each.plain_seconds = 0

        def timed(*values: Any) -> None:
            began = synchronized_clock(devices)
            function(*values)
            laps.append(synchronized_clock(devices) - began)

        observe(timed, inputs, order=0)
        inside = sum(each.plain_seconds or 0 for each in stopwatches)
        return laps[0] - inside if laps and frames_traced() == traced else None

    def _timings(self, half: int, compilation: Compilation) -> Iterator[Timing]:
        stopwatch = self._stopwatches.get(id(compilation))
        for step, work in enumerate(numbered_work(compilation)):
            if stopwatch and (reading := stopwatch.readings.get(work)):
                devices = [buffer.first.device for buffer in buffers_of(work) if buffer.first.device.type != "meta"]
                # A step's results come last, and a CPU's scalar may be among a GPU's operands.
                bandwidth = copy_bandwidth(devices[-1], torch.get_num_threads()) if devices else None
                yield Timing(half=half, step=step, bandwidth=bandwidth, **vars(reading))
