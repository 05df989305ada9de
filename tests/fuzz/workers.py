"""Judges programs in child processes, so that a crash or a hang costs one program and not the run."""

import logging
import multiprocessing.connection
import random
import sys
import time
from dataclasses import dataclass

import torch

from tests.support.devices import device_fault, start_method
from tests.support.haste import hasten_dynamo
from tests.support.no_values import ignoring_values
from tests.triton.scrutiny import scrutinised

from .generate import generate, has_overlapping_inputs, on_device
from .judge import Verdict, judge, shrink
from .program import Program

_PATIENCE = 180  # Seconds for one program.
_PROGRAMS_PER_WORKER = 1000  # Loaded kernels and torch's caches are never freed.


@dataclass(frozen=True)
class Report:
    number: int
    program: Program
    overlapping: bool
    verdict: Verdict
    smallest: Program  # The smallest program found that has this verdict.


def numbered_program(seed, number, device="cpu", order=1):
    choices = random.Random(f"{seed}:{number}")
    while (program := generate(choices, order)) is None:
        pass
    return on_device(program, device)


def run_programs(numbers, settings):
    """Yield a Report for each number, in the order in which they finish."""
    waiting, busy = list(reversed(numbers)), {}
    try:
        while waiting or busy:
            while waiting and len(busy) < settings.jobs:
                worker = _Worker(settings)
                busy[worker.connection] = worker
                worker.assign(waiting.pop())
            ready = multiprocessing.connection.wait(list(busy), timeout=1)
            for connection, worker in list(busy.items()):
                if report := worker.receive() if connection in ready else worker.check_progress():
                    yield report
                    if waiting and report.verdict.outcome != "crash" and worker.assigned < _PROGRAMS_PER_WORKER:
                        worker.assign(waiting.pop())
                    else:
                        busy.pop(connection).stop()
    finally:
        for worker in busy.values():
            worker.stop()


class _Worker:
    def __init__(self, settings):
        context = multiprocessing.get_context(start_method(settings.device))
        self.connection, childs_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(childs_end, settings), daemon=True)
        self.process.start()
        childs_end.close()
        self.assigned = 0

    def assign(self, number):
        self.assigned += 1
        self.number, self.running, self.heard_at = number, None, time.monotonic()
        self.connection.send(number)

    def receive(self):
        try:
            message = self.connection.recv()
        except EOFError:
            self.process.join()
            return self._crash(f"exit code {self.process.exitcode}")
        if isinstance(message, Report):
            return message
        self.running, self.heard_at = message, time.monotonic()
        return None

    def check_progress(self):
        return self._crash(f"no answer in {_PATIENCE} s") if time.monotonic() - self.heard_at > _PATIENCE else None

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()

    def _crash(self, detail):
        if self.running is None:
            raise RuntimeError(f"the generator itself failed on program {self.number}: {detail}")
        program, overlapping = self.running
        return Report(self.number, program, overlapping, Verdict("crash", detail), program)


def _serve(connection, settings):
    torch.set_num_threads(settings.threads)
    logging.disable(logging.ERROR)  # Torch logs every error that it raises.
    hasten_dynamo()
    if not settings.values:
        ignoring_values().start()

    def announce_and_judge(program):
        connection.send((program, overlapping))
        with scrutinised(settings.target, settings.triton_mode):
            verdict = judge(program, settings.backend, settings.options)
        if device_fault(settings.device):
            sys.exit(verdict.detail)  # The parent reports the announced program, and starts another worker.
        return verdict

    while True:
        number = connection.recv()
        program = smallest = numbered_program(settings.seed, number, settings.device, settings.order)
        overlapping = has_overlapping_inputs(program)
        verdict = announce_and_judge(program)
        if verdict.failed and settings.shrink:
            smallest, verdict = shrink(program, verdict, announce_and_judge)
        connection.send(Report(number, program, overlapping, verdict, smallest))
