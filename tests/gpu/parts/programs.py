"""The first generated programs of seed 0."""

import logging
import time

from tests.fuzz.judge import Verdict, judge, shrink
from tests.fuzz.workers import numbered_program
from tests.support.devices import device_fault
from tests.support.haste import hasten_dynamo
from tests.support.no_values import ignoring_values

from ..results import Outcome
from .torch_worker import TorchWorker

_COUNT = 240
_SECONDS_TO_SHRINK = 15


def serve(connection):
    worker = TorchWorker(connection)
    logging.disable(logging.ERROR)  # Torch logs every error that it raises.
    hasten_dynamo()
    if not worker.settings.values:
        ignoring_values().start()
    numbers = {f"program {number}": number for number in range(_COUNT)}
    worker.serve(numbers, lambda name: _run(numbered_program(0, numbers[name], worker.settings.device)))


def _run(program):
    print(repr(program))  # A crash leaves nothing else.
    verdict = judge(program, "mutsafe", None)
    if verdict.failed:
        smallest, verdict = _shrunk(program, verdict)
        evidence = f"{verdict.traceback}\n--- the smallest script found\n{smallest.script('mutsafe', None)}"
        return Outcome("failed", f"{verdict.outcome}: {verdict.detail}", evidence)
    if verdict.outcome != "ok":
        return Outcome("skipped", f"{verdict.outcome}: {verdict.detail}")
    if verdict.uncompiled_because:
        return Outcome("skipped", f"right, but not compiled: {verdict.uncompiled_because[0]}")
    return Outcome("passed")


def _shrunk(program, verdict):
    """A wrong value can be narrowed down only while there is a GPU."""
    deadline = time.monotonic() + _SECONDS_TO_SHRINK

    def judge_in_time(smaller):
        is_over = time.monotonic() > deadline or device_fault(program.device)
        return Verdict("ok") if is_over else judge(smaller, "mutsafe", None)

    return shrink(program, verdict, judge_in_time)
