"""Refusals: why a graph runs uncompiled, and how the user is told."""

from collections.abc import Callable

from ..errors import UnsupportedError, warn
from .source import traced_line

LOCK_IS_HELD = "another thread holds Dynamo's lock while it waits for autograd"


class Unrepresentable(Exception):
    """Raised when the program does something that a pure graph over separate inputs cannot express."""

    def __init__(self, reason: str, line: str | None = None) -> None:
        # Kept apart from `args`, to which FX appends a dump of the node.
        self.reason, self.line = reason, line or traced_line()
        super().__init__(self.description)

    @property
    def description(self) -> str:
        return f"{self.reason}, at {self.line}"

    def without_frames(self) -> "Unrepresentable":
        """A copy to keep, or to raise in place of a kept one. Once raised, an exception keeps its frames alive."""
        return Unrepresentable(self.reason, self.line)


class Refusals:
    """Announces why one of Dynamo's graphs runs uncompiled. `report` gets each reason once, with its source line."""

    def __init__(self, report: Callable[[str, str], None], *, strict: bool) -> None:
        self._report, self._strict = report, strict
        self._announced: set[str] = set()

    def announce(self, refusal: Unrepresentable) -> None:
        """Warn of a refusal, or raise under `strict`. It must be called before anything runs uncompiled."""
        if self._strict:
            raise UnsupportedError(f"under `strict`, a graph may not run uncompiled: {refusal.description}") from None
        if refusal.description not in self._announced:
            self._announced.add(refusal.description)
            self._report(refusal.reason, refusal.line)
            warn(f"a graph runs uncompiled because {refusal.description}")
