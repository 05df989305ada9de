"""Compare many generated programs with eager. The exit status is 0 when none fails.

Program K of seed S is always the same, so `--seed S --first K --count 1` repeats it. A second run with the same
MUTSAFE_CACHE_DIR is served from the graph cache.
"""

import argparse
import collections
import os
import re
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from mutsafe_backend.options import TARGETS
from tests.support import devices
from tests.triton import scrutiny

from .workers import run_programs


def main():
    settings = _parse_arguments()
    started, reports = time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="mutsafe-fuzz-") as cache:
        os.environ.setdefault("MUTSAFE_CACHE_DIR", cache)
        for report in run_programs(range(settings.first, settings.first + settings.count), settings):
            reports.append(report)
            if report.verdict.outcome != "ok":
                _show(report, settings)
            if len(reports) % 500 == 0:
                print(f"# {len(reports)} programs in {time.monotonic() - started:.0f} s", flush=True)
    _summarise(reports, time.monotonic() - started)
    if not settings.values:
        print("# values were NOT compared")
    return int(any(report.verdict.failed for report in reports))


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--order", type=int, choices=(1, 2), default=1, help="2 differentiates every program twice")
    parser.add_argument("--target", choices=TARGETS, default="auto")
    devices.add_options(parser.add_argument)
    scrutiny.add_options(parser.add_argument)
    parser.add_argument("--backend", default="mutsafe", help="another backend, for comparison")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--threads", type=int, default=2, help="threads in each process")
    parser.add_argument("--no-shrink", dest="shrink", action="store_false")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write the scripts there, and print only the programs")
    settings = parser.parse_args()
    settings.options = {"target": settings.target} if settings.backend == "mutsafe" else None
    return settings


def _show(report, settings):
    heading = f"program {report.number} of seed {settings.seed}: {report.verdict.outcome}: {report.verdict.detail}"
    heading = textwrap.indent(heading, "# ") + "\n"
    script = heading + report.smallest.script(settings.backend, settings.options)
    if settings.save:
        settings.save.mkdir(parents=True, exist_ok=True)
        (settings.save / f"seed_{settings.seed}_program_{report.number}.py").write_text(script, "utf-8")
    print(heading + repr(report.smallest) if settings.save else script, flush=True)


def _summarise(reports, seconds):
    programs = [report.program for report in reports]
    outcomes = collections.Counter(report.verdict.outcome for report in reports)
    print(
        f"# {len(programs)} programs in {seconds:.0f} s: {len(set(programs))} distinct, "
        f"{sum(p.training for p in programs)} training, {sum(p.dynamic for p in programs)} dynamic, "
        f"{sum(len(p.calls) > 1 for p in programs)} called more than once"
    )
    print("# " + ", ".join(f"{outcome}: {count}" for outcome, count in outcomes.most_common()))
    notes = (_kind(note.partition(" (key")[0]) for report in reports for note in report.verdict.cache_notes)
    for note, count in collections.Counter(notes).most_common():
        print(f"#   {count:5}  {note}")
    for title, overlapping in (("without", False), ("with", True)):
        verdicts = [report.verdict for report in reports if report.overlapping == overlapping]
        if not verdicts:
            continue
        compiled = sum(verdict.outcome == "ok" and not verdict.uncompiled_because for verdict in verdicts)
        print(
            f"# {title} overlapping inputs, {compiled} of {len(verdicts)} ran compiled ({compiled / len(verdicts):.1%})"
        )
        reasons = collections.Counter(_kind(v.uncompiled_because[0]) for v in verdicts if v.uncompiled_because)
        for reason, count in reasons.most_common():
            print(f"#   {count:5}  {reason}")


def _kind(warning):
    """A warning without what is particular to one program."""
    return re.sub(r"\d+", "N", re.sub(r"\W*(at )?\S*generated_\d+\.py.*", "", warning, flags=re.S))


if __name__ == "__main__":
    sys.exit(main())
