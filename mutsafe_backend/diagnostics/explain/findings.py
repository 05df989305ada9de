"""The findings of `explain`, as plain data. The field names are the public keys of `to_dict()`.

Each `source` is `file:line: code`. Sizes are those of the explained call.
"""

from dataclasses import dataclass
from typing import Literal

Role = Literal["input", "output", "temporary"]


@dataclass(frozen=True)
class Step:
    kind: Literal["kernel", "call", "copy"]
    name: str
    operators: list[str]
    sources: list[str]
    code: str  # A kernel's generated source.
    reason: str  # Why a library call is one.


@dataclass(frozen=True)
class Write:
    """A write that goes straight into its target tensor, without a copy."""

    target: str
    step: int
    source: str


@dataclass(frozen=True)
class Copied:
    """A copy of a tensor's elements. `step` is None if AOTAutograd makes it after the graph."""

    kind: Literal["copy", "staged", "saved", "copy-back", "clone", "library"]
    tensor: str
    bytes: int
    step: int | None
    reason: str
    source: str


@dataclass(frozen=True)
class Saved:
    name: str
    dtype: str
    shape: list[int | None]
    bytes: int
    is_input: bool
    source: str


@dataclass(frozen=True)
class Unfused:
    producer: str
    consumer: str
    reason: str
    advice: str
    between: int | None  # The step that has to run between the two, if that is the reason.
    source: str


@dataclass(frozen=True)
class Lifetime:
    """The steps that read and write a buffer. An input also lives before those steps, and an output after."""

    name: str
    role: Role
    bytes: int
    reads: list[int]
    writes: list[int]


@dataclass(frozen=True)
class CudaGraph:
    captured: bool
    reason: str  # Why the graph was not captured.


@dataclass(frozen=True)
class AOTGraphFindings:
    graph: int
    kind: str
    steps: list[Step]
    in_place: list[Write]
    copies: list[Copied]
    saved: list[Saved]
    unfused: list[Unfused]
    buffers: list[Lifetime]
    cuda_graph: CudaGraph | None  # None without the option `cudagraphs`.


@dataclass(frozen=True)
class Uncompiled:
    kind: Literal["graph", "graph break", "frame"]
    reason: str
    source: str


@dataclass(frozen=True)
class Timing:
    """What step number `step` of `halves[half]` took. `seconds` and `bytes` are sums over its `runs`."""

    half: int
    step: int
    runs: int
    seconds: float
    bytes: int
    bandwidth: float | None  # The bytes that a plain copy moves in a second on the step's device.
    reads: list[str]  # Such as "float32[8, 64]".
    writes: list[str]
    inner_copies: list[list[int]]  # The shapes of the tensors that a library call was seen to copy.


@dataclass(frozen=True)
class Findings:
    function: str
    halves: list[AOTGraphFindings]
    uncompiled: list[Uncompiled]
    notes: list[str]
    profile: list[Timing] | None = None  # Slowest first. None until the report is profiled.
    uncompiled_seconds: float | None = None  # The call's time outside its graphs, if profiled and any is uncompiled.
