"""`explain`, which compiles and runs one call, and the report that it returns."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..sandbox.modes import Modes
from ..sandbox.user_call import Compiler, UserCall, require_callable
from .findings import Findings
from .inquiry import examine, examine_and_time
from .page import as_html
from .profile_table import profile_text
from .tables import as_text


class Profile:
    """The time of each step, slowest first. Print it; the report has the same as data and as a chart."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def __repr__(self) -> str:
        return profile_text(self._findings)


class Report:
    """The findings of `explain`. Print the report, read it with `to_dict()`, or browse it after `write_html(path)`."""

    def __init__(self, call: UserCall, compiler: Compiler) -> None:
        self._call, self._compiler, self._modes = call, compiler, Modes()
        self._findings = examine(call, compiler)

    def __repr__(self) -> str:
        return as_text(self._findings)

    def profile(self) -> Profile:
        """Compiles and runs the call again, on copies, and times each step.

        From then on `to_dict()` has the times under `"profile"`, and the HTML page has a chart.
        """
        with self._modes.restored():
            self._findings = examine_and_time(self._call, self._compiler)
        return Profile(self._findings)

    def to_dict(self) -> dict[str, Any]:
        """The findings as plain data that `json` can write."""
        return dataclasses.asdict(self._findings)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the findings as one HTML page that needs no other file and no network."""
        Path(path).write_text(as_html(self._findings), "utf-8", "backslashreplace")


def explain(
    fn: Callable[..., Any], *, dynamic: bool | None = None, fullgraph: bool = False, **options: Any
) -> Callable[..., Report]:
    """`explain(fn)(*args)` compiles and runs `fn`, forward and backward, and reports its kernels, calls and copies.

    It runs on copies: tensors, module state and random state are left as they were. `dynamic` and `fullgraph` are
    `torch.compile`'s, and `options` are the backend's.

    Like `torch.compiler.reset()`, it makes compiled functions compile again on their next call.
    """
    require_callable(fn, "explain")
    compiler = Compiler("mutsafe", dynamic, fullgraph, options)

    def run(*args: Any, **kwargs: Any) -> Report:
        return Report(UserCall(fn, args, kwargs), compiler)

    return run
