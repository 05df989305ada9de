"""A process that runs cases of one part, one after another, as the supervisor names them."""

import faulthandler
import importlib
import os
import platform
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from .results import Outcome


class Worker:
    def __init__(self, connection):
        self._connection = connection
        self.settings = connection.recv()

    def serve(self, names, run):
        """`run(name)` raises, or returns an Outcome."""
        self._send("listed", (list(names), self.describe_machine()))
        while True:
            self._send("ended", self.attempt(run, self._connection.recv()))

    def wait_until_alone(self):
        """Returns when no other process of the run is at work."""
        self._send("parked", None)
        self._connection.recv()

    def describe_machine(self):
        return {"python": platform.python_version(), "cores": len(os.sched_getaffinity(0))}

    def attempt(self, run, name):
        """The case's Outcome, and whether this process is fit for another case."""
        try:
            return run(name), True
        except Exception as error:
            return failure(error), True

    def _send(self, kind, content):
        self._connection.send((kind, content, sum(os.times()[:4])))


def failure(error):
    """The Outcome of a case that has raised."""
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    return Outcome("failed", summary, "".join(traceback.format_exception(error)))


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    _, module, handle = sys.argv
    importlib.import_module(module).serve(Connection(int(handle)))
