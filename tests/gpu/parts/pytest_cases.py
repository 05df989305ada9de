"""Serves pytest's tests as cases."""

import sys

import pytest
from _pytest.runner import runtestprotocol

from tests.support.placement import ON_CPU, reason_in

from ..results import Outcome
from .torch_worker import TorchWorker


def serve_tests(connection, paths, is_wanted):
    worker = TorchWorker(connection)
    options = ["--device", worker.settings.device, *["--no-values"] * (not worker.settings.values)]
    # The supervisor collects what is printed, and the stacks of a crash.
    quiet = ["-qq", "--capture=no", "--tb=short", "-p", "no:faulthandler", "-p", "no:cacheprovider"]
    status = pytest.main([*paths, *options, *quiet], plugins=[_Server(worker, is_wanted)])
    sys.exit(f"pytest ended with {status!r}")


class _Server:
    def __init__(self, worker, is_wanted):
        self._worker, self._is_wanted = worker, is_wanted
        self._uncollected = {}

    def pytest_collectreport(self, report):
        """A file that cannot be imported becomes a case that fails, and the other files still run."""
        if report.failed:
            self._uncollected[report.nodeid] = report

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items if self._is_wanted(item)}

        def run(name):
            if name in self._uncollected:
                return _outcome([self._uncollected[name]])
            if self._worker.settings.device != "cpu" and (reason := reason_in(ON_CPU, name)):
                return Outcome("skipped", f"it stays on the CPU: {reason}")
            # With the session as the next item, its fixtures are kept and all others are torn down.
            return _outcome(runtestprotocol(items[name], log=False, nextitem=session))

        self._worker.serve([*self._uncollected, *items], run)


def _outcome(reports):
    if failed := [report for report in reports if report.failed]:
        crash = getattr(failed[0].longrepr, "reprcrash", None)
        summary = crash.message if crash else failed[0].longreprtext.strip().rpartition("\n")[2]
        return Outcome("failed", " ".join(summary.split())[:400], "\n".join(each.longreprtext for each in failed))
    if skipped := next((report for report in reports if report.skipped), None):
        reason = f"expected to fail: {skipped.wasxfail}" if hasattr(skipped, "wasxfail") else skipped.longrepr[2]
        return Outcome("skipped", reason.removeprefix("Skipped: "))
    return Outcome("passed")
