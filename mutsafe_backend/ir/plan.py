"""Plans: a program's steps in order, with every value assigned to memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from .kernel import Kernel
from .program import Call, Program
from .values import Origin, Value


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """A block of memory, made for the value `first`: an input, a call's result, or a new allocation.

    Distinct buffers share no memory that is written, but for what a call's result borrows. All
    values in a buffer have their address 0 at its start.
    """

    name: str
    first: Value

    def __repr__(self) -> str:
        return self.name


Placement: TypeAlias = Mapping[Value, Buffer]


@dataclass(frozen=True, eq=False)
class Launch:
    """Runs a kernel. An `Update` only writes its own elements, so its buffer must hold its destination."""

    kernel: Kernel
    memory: Placement  # For each of `kernel.values`.


@dataclass(frozen=True, eq=False)
class Invoke:
    """Runs a call. The buffer of each value in `call.updates` must hold the value that it starts from."""

    call: Call
    memory: Placement  # For each value that it views, returns or updates.


@dataclass(frozen=True, eq=False)
class Copy:
    """Copies the elements of `value.layout` from one buffer to the same addresses in another."""

    value: Value
    source: Buffer
    target: Buffer
    reason: str
    origin: Origin


Step: TypeAlias = Launch | Invoke | Copy


@dataclass(frozen=True, eq=False)
class Plan:
    """`program` gives the interface and the meaning; its statements run as fused in the steps' kernels."""

    program: Program
    entry: Placement  # For each of `program.given`.
    steps: tuple[Step, ...]
    exit: Placement  # For each value in `program.results`.
