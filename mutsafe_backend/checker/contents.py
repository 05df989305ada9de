"""What one buffer holds, as facts of the form "this value, except where these writes landed"."""

from dataclasses import dataclass

from ..ir.values import Value
from .accesses import Access
from .regions import Region, disjoint
from .rejection import Rejection


@dataclass(frozen=True)
class _Fact:
    """A value is there, but for the writes from number `since` on, and those it `inherited` from its destination."""

    since: int
    inherited: tuple[Access, ...] = ()


class Contents:
    """Facts point into one log of writes, so a write costs the same however many old values it damages."""

    def __init__(self) -> None:
        self._writes: list[Access] = []
        self._facts: dict[Value, _Fact] = {}
        self._spans: dict[tuple[int, int], Region] = {}

    def define(self, value: Value, *writes: Access) -> None:
        """After `writes`, all of `value` is here."""
        self._writes += writes
        self._facts[value] = _Fact(len(self._writes))

    def update(self, destination: Access, result: Value, *writes: Access) -> None:
        """`writes` turn what is left of `destination` into `result`."""
        fact = self._fact_for(destination, "update")
        inherited = (*fact.inherited, *self._writes[fact.since :])
        self._writes += writes
        self._facts[result] = _Fact(len(self._writes), inherited)

    def read(self, read: Access) -> None:
        fact = self._fact_for(read, "read")
        clobber = next(filter(read.may_overlap, fact.inherited), None) or self._first_overlap(read, fact.since)
        if clobber:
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

    def _first_overlap(self, read: Access, start: int) -> Access | None:
        """Skips aligned blocks of writes at once, so that many late reads of old values do not take quadratic time."""
        while start < len(self._writes):
            length = 1
            while start % (2 * length) == 0 and start + 2 * length <= len(self._writes):
                length *= 2
            while length > 1 and not disjoint(read.region, self._span(start, length)):
                length //= 2
            if length == 1 and read.may_overlap(self._writes[start]):
                return self._writes[start]
            start += length
        return None

    def _span(self, start: int, length: int) -> Region:
        """A region that includes `length` writes, from number `start` on."""
        if length == 1:
            return self._writes[start].region
        if (start, length) not in self._spans:
            half = length // 2
            self._spans[start, length] = self._span(start, half) | self._span(start + half, half)
        return self._spans[start, length]
