"""Test and time mutsafe on a GPU, from a bare copy of the tree, with no network and nothing installed.

The exit status is 0 if every chosen case ran and passed, 3 if so but a target for speed was missed, and otherwise 1.
"""

import argparse
import contextlib
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

from . import table
from .environment import worker_environment
from .parts import PARTS
from .results import Results
from .supervisor import Supervisor


def main(argv=None, parts=PARTS):
    settings = _parse_arguments(argv, parts)
    chosen = [part for part in parts if part.name in settings.parts]
    results = Results(settings, chosen)
    with tempfile.TemporaryDirectory(prefix="mutsafe-gpu-") as scratch, contextlib.suppress(KeyboardInterrupt):
        Supervisor(settings, results, worker_environment(Path(scratch)), Path(scratch)).run()
    missed = table.missed_targets(results.as_dict())
    status = 1 if not results.all_passed() else 3 if missed else 0
    results.close(status)
    text = "\n".join(table.lines(results.as_dict()))
    (settings.out / "table.txt").write_text(text + "\n", "utf-8")
    print(f"\n{text}")
    return status


def _parse_arguments(argv, parts):
    names = [part.name for part in parts]
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=names, default=names, metavar="PART", help=f"some of {', '.join(names)}")
    add("--only", type=_pattern, default="", metavar="PATTERN", help="a regular expression for the names of cases")
    add("--cases", type=_positive(int), metavar="N", help="at most so many of each part, evenly spread")
    add("--jobs", type=_positive(int), default=len(os.sched_getaffinity(0)), help="processes at work at once")
    add("--minutes", type=_positive(float), default=8.5, help="the deadline of the whole run")
    add("--patience", type=_positive(float), default=1.0, help="a factor for the time after which a case is hung")
    add("--scale", choices=("tiny", "gpu"), default="gpu", help="the sizes of the models and the timed workloads")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU serves to try the command itself")
    add("--no-values", dest="values", action="store_false", help="compare all but values, as the stub of CUDA needs")
    add("--out", type=Path, default=Path("build/gpu"), metavar="DIR", help="for results.json, failures.txt, table.txt")
    settings = parser.parse_args(argv)
    try:
        settings.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")
    return settings


def _pattern(text):
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from error


def _positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not positive")
        return kind(text)

    return number


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A run that is told to stop still reports.
    sys.exit(main())
