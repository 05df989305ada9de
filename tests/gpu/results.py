"""What has been found so far, kept on disk as it grows: results.json, and failures.txt with each failure in full."""

import collections
import json
import re
import shlex
import time
from dataclasses import asdict, dataclass, field

_MOST_CHARACTERS = 60_000  # Of one failure's evidence.
_FAILURES_IN_FULL = 30  # For each part. Later ones keep less, so that the file stays small.


@dataclass
class Outcome:
    status: str  # "passed", "failed" or "skipped".
    summary: str = ""
    evidence: str = ""  # All that may help to mend a failure without the GPU.
    data: dict = field(default_factory=dict)


class Progress:
    """One part's cases, and the outcomes of those that have ended."""

    def __init__(self, part):
        self.part = part
        self.available = None  # How many cases the part has. Its first worker lists them.
        self.chosen, self.waiting, self.ended = [], collections.deque(), {}
        self.errors = []  # Of workers that died outside any case.
        self.cut_short = []  # The cases that were running at the deadline.
        self.started = self.deadline = None  # Set when its first worker starts.
        self.is_over = False
        self.seconds = self.cpu_seconds = 0.0

    def choose(self, names, settings):
        chosen = [name for name in names if re.search(settings.only, name)]
        count = min(len(chosen), settings.cases or len(chosen))
        self.available, self.chosen = len(names), [chosen[n * len(chosen) // count] for n in range(count)]
        self.waiting.extend(self.chosen)

    def count(self, status):
        return sum(case["status"] == status for case in self.ended.values())

    @property
    def status(self):
        if self.errors or self.count("failed"):
            return "failed"
        if self.available is None or len(self.ended) < len(self.chosen):
            return "cut short" if self.is_over else "running"
        return "passed" if self.count("passed") else "all skipped" if self.chosen else "none chosen"

    def as_dict(self):
        return {
            "status": self.status,
            "available": self.available,
            "chosen": len(self.chosen),
            **{status: self.count(status) for status in ("passed", "failed", "skipped")},
            "seconds": round(self.seconds, 1),
            "cpu_seconds": round(self.cpu_seconds, 1),
            "errors": self.errors,
            "cut_short": self.cut_short,
            "cases": self.ended,
        }


class Results:
    def __init__(self, settings, parts):
        self.parts = [Progress(part) for part in parts]
        self.machine = {}
        self.started = time.monotonic()
        self._settings, self._exit_status = settings, None
        self._failures = settings.out / "failures.txt"
        self._failures.write_text("")
        (settings.out / "table.txt").unlink(missing_ok=True)
        self.save()

    def add(self, progress, name, outcome, seconds):
        entry = progress.ended[name] = asdict(outcome) | {"seconds": round(seconds, 2)}
        del entry["evidence"]
        if outcome.status == "failed":
            self._report(progress, name, outcome.summary, f"{self._command(progress, name)}\n\n{outcome.evidence}")

    def add_error(self, progress, summary, evidence):
        if summary not in progress.errors:
            self._report(progress, "outside any case", summary, evidence)
        progress.errors.append(summary)

    def add_cut(self, progress, name, evidence):
        """A case that the deadline has ended. Its stack tells a hang from slow work."""
        progress.cut_short.append(name)
        self._report(progress, name, "still running at the deadline", evidence)

    def all_passed(self):
        statuses = {progress.status for progress in self.parts}
        return "passed" in statuses and statuses <= {"passed", "none chosen"}

    def close(self, exit_status):
        for progress in self.parts:
            progress.is_over = True
        self._exit_status = exit_status
        self.save()

    def as_dict(self):
        return {
            "exit_status": self._exit_status,
            "values_compared": self._settings.values,
            "machine": self.machine,
            "settings": vars(self._settings) | {"out": str(self._settings.out)},
            "seconds": round(time.monotonic() - self.started, 1),
            "parts": {progress.part.name: progress.as_dict() for progress in self.parts},
        }

    def save(self):
        draft = self._settings.out / "results.draft"
        draft.write_text(json.dumps(self.as_dict(), indent=1) + "\n")
        draft.replace(self._settings.out / "results.json")

    def _command(self, progress, name):
        words = ["--parts", progress.part.name, "--only", f"^{re.escape(name)}$"]
        words += ["--scale", self._settings.scale, "--device", self._settings.device]
        return "python -m tests.gpu " + shlex.join(words + ["--no-values"] * (not self._settings.values))

    def _report(self, progress, name, summary, evidence):
        heading = f"{progress.part.name}: {name}: {summary}"
        print(heading[:300], flush=True)
        half = _MOST_CHARACTERS // (2 if progress.count("failed") <= _FAILURES_IN_FULL else 16)
        if len(evidence) > 2 * half:
            evidence = f"{evidence[:half]}\n[...]\n{evidence[-half:]}"
        with self._failures.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{'=' * 120}\n{heading}\n{evidence}\n\n")
