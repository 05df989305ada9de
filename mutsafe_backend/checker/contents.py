"""What one buffer holds, as facts of the form "this value, except where these writes landed"."""

from dataclasses import dataclass
from itertools import chain

from ..ir.values import Value
from .accesses import Access
from .rejection import Rejection
from .write_log import WriteLog


@dataclass(frozen=True)
class _Fact:
    """The fact that a value is there, but for writes from number `since` on and any `inherited` from a destination."""

    since: int
    inherited: tuple[Access, ...] = ()


class Contents:
    """The facts about one buffer. They point into one log, so a write costs the same however many it weakens."""

    def __init__(self) -> None:
        self._log = WriteLog()
        self._writes = self._log.writes
        self._facts: dict[Value, _Fact] = {}

    def define(self, value: Value, *writes: Access) -> None:
        """Record that all of `value` is in the buffer after `writes`."""
        self._writes += writes
        self._facts[value] = _Fact(len(self._writes))

    def update(self, destination: Access, result: Value, *writes: Access) -> None:
        """Record that `writes` turn what is left of `destination` into `result`."""
        fact = self._fact_for(destination, "update")
        inherited = (*fact.inherited, *self._writes[fact.since :])
        self._writes += writes
        self._facts[result] = _Fact(len(self._writes), inherited)

    def read(self, read: Access) -> None:
        fact = self._fact_for(read, "read")
        for clobber in chain(filter(read.may_overlap, fact.inherited), self._log.overlapping(read, fact.since)):
            raise Rejection(f"the read of {read} is clobbered by the write of {clobber}")

    def _fact_for(self, access: Access, verb: str) -> _Fact:
        if access.value in self._facts:
            return self._facts[access.value]
        if access.is_empty:
            return _Fact(len(self._writes))
        if self._writes:
            found = f"the write of {self._writes[-1]}"
        else:
            found = ", ".join(map(str, self._facts)) or "memory that nothing has written"
        raise Rejection(f"the {verb} of {access} does not find {access.value} there, but {found}")
