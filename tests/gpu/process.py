"""A worker process, as the supervisor sees it."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time

from .environment import ROOT


class Process:
    """Its state is "starting", "working", "parked" while it waits for an idle machine, or "alone" once it has one."""

    def __init__(self, progress, settings, environment, scratch):
        self.progress, self.case, self.cpu_seconds = progress, None, 0.0
        self.connection, theirs = multiprocessing.Pipe()
        handle, self._log = tempfile.mkstemp(dir=scratch, suffix=".log")
        self._log_start = 0
        self._child = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", progress.part.module, str(theirs.fileno())],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=handle,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Its compilers and other children are ended with it.
        )
        os.close(handle)
        theirs.close()
        self.enter("starting")
        self.send(settings)

    def enter(self, state):
        self.state, self.since = state, time.monotonic()

    def assign(self, case):
        self.case, self.case_started, self._log_start = case, time.monotonic(), os.path.getsize(self._log)
        self.enter("working")
        self.send(case)

    def send(self, message):
        with contextlib.suppress(ConnectionError):  # Its death shows at the next read.
            self.connection.send(message)

    def output(self):
        """What it has printed since its case began."""
        with open(self._log, "rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    def ask_for_stacks(self):
        """Makes it print where each thread is, and end."""
        self._child.terminate()

    def exit_status(self, patience):
        """In words, or None if it is still alive after so many seconds."""
        try:
            code = self._child.wait(patience)
        except subprocess.TimeoutExpired:
            return None
        return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self.exit_status(patience=2)  # A process that is stuck in the driver may never end.
        self.connection.close()
