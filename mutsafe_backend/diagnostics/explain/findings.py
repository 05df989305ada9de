"""What `explain` finds, as plain data. Each `source` is `file:line: code`. Sizes are those of the explained call."""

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


@dataclass(frozen=True)
class Write:
    """A write straight into the tensor that the program writes."""

    target: str
    step: int
    source: str


@dataclass(frozen=True)
class Copied:
    """A copy that eager does not make. One that AOTAutograd makes after the last step has no step."""

    kind: Literal["copy", "staged", "saved", "copy-back"]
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
    source: str


@dataclass(frozen=True)
class Lifetime:
    """A buffer. An input exists before its first step, and an output after its last."""

    name: str
    role: Role
    bytes: int
    reads: list[int]
    writes: list[int]


@dataclass(frozen=True)
class CudaGraph:
    captured: bool
    reason: str  # Why not.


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
    kind: Literal["graph", "graph break"]
    reason: str
    source: str


@dataclass(frozen=True)
class Findings:
    function: str
    halves: list[AOTGraphFindings]
    uncompiled: list[Uncompiled]
    notes: list[str]
