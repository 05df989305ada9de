"""The writes to one buffer, and the search for those that an access may overlap."""

from collections.abc import Iterator

from .accesses import Access
from .regions import Region, disjoint


class WriteLog:
    """A list of writes that only grows. A search skips aligned blocks of it at once, so n searches take n log n."""

    def __init__(self) -> None:
        self.writes: list[Access] = []
        self._spans: dict[tuple[int, int], Region] = {}

    def overlapping(self, access: Access, start: int = 0) -> Iterator[Access]:
        """The writes from number `start` on that may have a byte in common with `access`."""
        while start < len(self.writes):
            length = 1
            while start % (2 * length) == 0 and start + 2 * length <= len(self.writes):
                length *= 2
            while length > 1 and not disjoint(access.region, self._span(start, length)):
                length //= 2
            if length == 1 and access.may_overlap(self.writes[start]):
                yield self.writes[start]
            start += length

    def _span(self, start: int, length: int) -> Region:
        """A region that includes `length` writes, from number `start` on."""
        if length == 1:
            return self.writes[start].region
        if (start, length) not in self._spans:
            half = length // 2
            self._spans[start, length] = self._span(start, half) | self._span(start + half, half)
        return self._spans[start, length]
