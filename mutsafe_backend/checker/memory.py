"""All of a plan's buffers: who owns each, what may be written to it, and what it holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..ir.plan import Buffer, Placement
from ..ir.values import Host, Origin, Value
from .accesses import Access
from .contents import Contents
from .regions import ends_within, lies_among
from .rejection import Rejection


class Memory:
    def __init__(self) -> None:
        self._contents: defaultdict[Buffer, Contents] = defaultdict(Contents)
        self._callers: set[Buffer] = set()
        self._read_only: dict[Buffer, str] = {}  # With the reason.
        self._lenders: dict[Buffer | Host, Placement] = {}

    def receive_given(self, value: Value, buffer: Buffer, *, writable: bool) -> None:
        self.receive(value, buffer, lenders={})
        self._callers.add(buffer)
        if not writable:
            self._read_only[buffer] = f"the program does not update {value}"

    def receive(self, value: Value, buffer: Buffer, lenders: Placement) -> None:
        if buffer.first is not value or buffer in self._contents:
            raise Rejection(f"{value} arrives in memory of its own, which {buffer} is not")
        self._contents[buffer].define(value)
        self._lenders[buffer] = lenders
        if lenders:
            self._read_only[buffer] = f"{value} may share the memory of {next(iter(lenders))}"

    def receive_host(self, host: Host, lenders: Placement) -> None:
        """Records what a host borrows, since a tensor that only the launcher handles, such as a sparse one, may."""
        self._lenders[host] = lenders

    def belongs_to_caller(self, buffer: Buffer) -> bool:
        return buffer in self._callers

    def borrowed_reads(self, borrower: Buffer | Host, origin: Origin) -> Iterator[Access]:
        """The reads of borrowed memory that a use of `borrower` implies."""
        name = borrower.first if isinstance(borrower, Buffer) else borrower
        for value, buffer in self._lenders.get(borrower, {}).items():
            yield Access(value, buffer, value.layout, value.dtype.itemsize, origin, name)

    def read(self, reads: Iterable[Access]) -> None:
        for read in reads:
            self._contents[read.buffer].read(read)

    def define(self, write: Access) -> None:
        self._admit(write)
        self._contents[write.buffer].define(write.value, write)

    def update(self, destination: Access, result: Value, writes: Sequence[Access]) -> None:
        for write in writes:
            self._admit(write)
        self._contents[destination.buffer].update(destination, result, *writes)

    def _admit(self, write: Access) -> None:
        if objection := self._read_only.get(write.buffer) or self._misfit(write.value, write.buffer):
            raise Rejection(f"the write of {write} is not allowed: {objection}")

    def _misfit(self, value: Value, buffer: Buffer) -> str | None:
        first = buffer.first
        if value.device != first.device or value.dtype.itemsize != first.dtype.itemsize:
            return f"{buffer} was made for {first.dtype} on {first.device}, not {value.dtype} on {value.device}"
        if value.layout == first.layout or 0 in value.layout.sizes:
            return None
        # The gaps between an input's elements are the caller's, while those of an allocation are nobody's.
        fits = lies_among if buffer in self._callers else ends_within
        return None if fits(value.layout, first.layout) else f"{value.layout} does not fit in {first.layout}"
