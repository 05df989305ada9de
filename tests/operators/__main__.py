"""Runs PyTorch's operator samples against eager, and exits with 1 if any fails."""

import argparse
import collections
import fnmatch
import sys

from mutsafe_backend.options import TARGETS
from tests.support import devices
from tests.triton import scrutiny

from .cases import VARIANTS
from .database import DTYPES, OPERATORS
from .judge import OUTCOMES, Settings
from .workers import judge_all


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.operators", description=__doc__)
    parser.add_argument("--operator", nargs="+", default=["*"], help="names, or patterns such as 'nn.functional.*'")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--target", choices=TARGETS, default="auto")
    devices.add_options(parser.add_argument)
    scrutiny.add_options(parser.add_argument)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="samples to skip, to go on from a run with that --limit")
    parser.add_argument("--limit", type=int, default=sys.maxsize, help="samples for each operator, dtype and variant")
    parser.add_argument("--lowered", action="store_true", help="only operators that reach a rule or a decomposition")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--patience", type=int, default=7200, help="seconds after which an operator counts as hung")
    parser.add_argument("--show", nargs="+", choices=OUTCOMES, default=["failed"], help="the outcomes to print")
    given = parser.parse_args()
    operators = list(dict.fromkeys(name for pattern in given.operator for name in fnmatch.filter(OPERATORS, pattern)))
    if not operators:
        parser.error("no operator has such a name")
    settings = Settings(
        target=given.target,
        device=given.device,
        values=given.values,
        triton_mode=given.triton_mode,
        dtypes=tuple(given.dtype),
        variants=tuple(given.variant),
        seed=given.seed,
        first=given.first,
        limit=given.limit,
        lowered_only=given.lowered,
        dynamic=given.dynamic,
    )
    totals, kernels, judged = collections.Counter(), 0, 0
    for operator, report in judge_all(operators, settings, jobs=given.jobs, patience=given.patience):
        counts = collections.Counter(verdict.outcome for verdict in report.verdicts)
        totals, kernels, judged = totals + counts, kernels + report.kernels, judged + bool(counts)
        if counts:
            print(
                f"{operator}: {', '.join(f'{n} {outcome}' for outcome, n in counts.items())}; {report.kernels} kernels"
            )
        for verdict in report.verdicts:
            if verdict.outcome in given.show:
                print(f"  {verdict.outcome}: {verdict.case} {verdict.detail}")
        sys.stdout.flush()
    print(
        f"\n{totals.total()} cases of {judged} operators, in {kernels} kernels"
        + "; values were NOT compared" * (not given.values)
    )
    for outcome, meaning in OUTCOMES.items():
        print(f"{totals[outcome]:8} {outcome}: {meaning}")
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
