"""Shares the cores among the parts, and keeps them to their deadlines. It never imports torch, so no GPU can harm it.

First all parts work at once. A case that must be timed compiles then too, and parks. When nothing else is left, the
parked cases get the machine one at a time.
"""

import multiprocessing.connection
import time

from .process import Process
from .results import Outcome

_MOST_ERRORS = 2  # After so many workers have died outside a case, a part gets no more.
_SECONDS_ALONE = 40  # After which a timing counts as hung.


class Supervisor:
    def __init__(self, settings, results, environment, scratch):
        self._settings, self._results = settings, results
        self._environment, self._scratch = environment, scratch
        self._processes = []
        self._saved_at = 0.0

    def run(self):
        seconds = self._settings.minutes * 60
        end = self._results.started + seconds
        reserve = min(sum(progress.part.seconds_alone for progress in self._results.parts), seconds / 3)
        try:
            self._work_together(end - reserve)
            self._work_alone(end)
        finally:
            self._cut(self._processes)

    def _work_together(self, end):
        while live := [progress for progress in self._results.parts if not progress.is_over]:
            self._start_processes(live, end)
            self._poll()
            for progress in live:
                is_late = time.monotonic() > (progress.deadline or end)
                if is_late or not (self._needs_processes(progress) or self._busy(progress)):
                    self._cut(self._busy(progress))
                    progress.is_over = True
                    self._announce(progress)

    def _work_alone(self, end):
        for process in list(self._processes):
            if process in self._processes and time.monotonic() < end:
                process.enter("alone")
                process.send("go on")
                while process in self._processes and time.monotonic() < end:
                    self._poll()

    def _start_processes(self, live, end):
        jobs = self._settings.jobs
        while len(self._busy()) < jobs and (needy := list(filter(self._needs_processes, live))):
            progress = min(needy, key=lambda each: (len(self._busy(each)) / each.part.share, each.deadline is None))
            if progress.deadline is None:
                # With fewer jobs than parts, a part must leave time for those that have yet to start.
                now, shares = time.monotonic(), sum(each.part.share for each in live)
                fraction = 1 if jobs >= len(live) else min(1, jobs * progress.part.share / shares)
                progress.deadline, progress.started = now + (end - now) * fraction, now
            self._processes.append(Process(progress, self._settings, self._environment, self._scratch))

    def _needs_processes(self, progress):
        if len(progress.errors) >= _MOST_ERRORS:
            return False
        starting = sum(process.state == "starting" for process in self._busy(progress))
        if progress.available is None:
            return starting < min(progress.part.share, self._settings.cases or progress.part.share)
        # A new process takes as long to start as a few cases take to run.
        is_worthwhile = progress.part.isolated or not self._busy(progress) or self._seconds_left(progress) > 20
        return starting < len(progress.waiting) and is_worthwhile

    def _seconds_left(self, progress):
        """What the waiting cases would take with the processes that the part has."""
        times = [case["seconds"] for case in progress.ended.values()] or [progress.part.patience]
        return len(progress.waiting) * sum(times) / len(times) / len(self._busy(progress))

    def _busy(self, progress=None):
        return [each for each in self._processes if each.state != "parked" and progress in (None, each.progress)]

    def _poll(self):
        ready = multiprocessing.connection.wait([process.connection for process in self._processes], timeout=0.2)
        for process in list(self._processes):
            patience = _SECONDS_ALONE if process.state == "alone" else process.progress.part.patience
            patience *= self._settings.patience
            if process.connection in ready:
                self._receive(process)
            elif status := process.exit_status(patience=0):  # Its children may hold the connection open.
                if not process.connection.poll():
                    self._lose(process, f"crashed with {status}")
            elif process.state != "parked" and time.monotonic() - process.since > patience:
                process.ask_for_stacks()
                process.exit_status(patience=2)
                self._lose(process, f"hung: no answer in {patience:.0f} s")
        if time.monotonic() - self._saved_at > 1:
            self._saved_at = time.monotonic()
            self._results.save()

    def _receive(self, process):
        progress = process.progress
        try:
            kind, content, cpu_seconds = process.connection.recv()
        except (EOFError, OSError):
            self._lose(process, f"crashed with {process.exit_status(patience=5)}")
            return
        progress.cpu_seconds += cpu_seconds - process.cpu_seconds
        progress.seconds, process.cpu_seconds = time.monotonic() - progress.started, cpu_seconds
        if kind == "parked":
            process.enter("parked")
            return
        if kind == "listed":
            names, self._results.machine = content
            if progress.available is None:
                progress.choose(names, self._settings)
            can_go_on = True
        else:
            outcome, is_sound = content
            self._end_case(process, outcome)
            can_go_on = is_sound and not progress.part.isolated
        if can_go_on and progress.waiting and not progress.is_over:
            process.assign(progress.waiting.popleft())
        else:
            self._remove(process)

    def _end_case(self, process, outcome):
        if outcome.status == "failed":
            outcome.evidence += f"\n--- the process's output\n{process.output()}"
        self._results.add(process.progress, process.case, outcome, time.monotonic() - process.case_started)

    def _lose(self, process, summary):
        if process.case is None:
            last_line = process.output().strip().rpartition("\n")[2]
            self._results.add_error(process.progress, f"{summary}: {last_line}", process.output())
        else:
            self._end_case(process, Outcome("failed", summary))
        self._remove(process)

    def _cut(self, processes):
        processes = list(processes)
        for process in processes:
            process.ask_for_stacks()
        for process in processes:
            if process.case is not None:
                process.exit_status(patience=0.3)
                self._results.add_cut(process.progress, process.case, process.output())
            self._remove(process)

    def _remove(self, process):
        self._processes.remove(process)
        process.kill()

    def _announce(self, progress):
        parked = sum(process.progress is progress for process in self._processes)
        state = f"{parked} ready to be timed" if parked else progress.status
        print(f"[{time.monotonic() - self._results.started:4.0f} s] {progress.part.name}: {state}", flush=True)
