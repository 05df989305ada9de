"""Records of what was compiled or refused, which `explain` and the tests collect."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from ..codegen.launcher import Launcher
from ..cudagraphs import Replayer
from ..frontend.aot_graph import AOTGraph, BoxedFunction
from ..fusion import Fused
from ..ir.plan import Plan
from ..ir.program import Program


@dataclass(frozen=True, eq=False)
class Captured:
    """The number and the input names of one of Dynamo's graphs."""

    number: int
    input_names: Sequence[str]


@dataclass(frozen=True)
class Compilation:
    """One compiled AOT graph, with the result of each stage."""

    aot_graph: AOTGraph
    decomposed: GraphModule
    lowered: Program
    fused: Fused
    plan: Plan
    launcher: Launcher
    graph: Captured
    replayer: Replayer | None = None  # Under `cudagraphs`.
    intercepted: BoxedFunction | None = None  # What runs in its place while `explain` times it.

    @property
    def run(self) -> BoxedFunction:
        return self.intercepted or self.replayer or self.launcher.run


@dataclass(frozen=True)
class Refusal:
    """The reason why a graph runs uncompiled, on some calls or on all."""

    graph: Captured
    reason: str
    source: str


# Not thread-local: autograd compiles a backward graph on a thread of its own.
_watchers: dict[int, tuple[type, list[Any]]] = {}


@contextlib.contextmanager
def recording(kind: type[Compilation | Refusal] = Compilation) -> Iterator[list[Any]]:
    """Collects every AOT graph that is compiled meanwhile, or every refusal."""
    seen: list[Any] = []
    _watchers[id(seen)] = kind, seen
    try:
        yield seen
    finally:
        del _watchers[id(seen)]


def is_recording() -> bool:
    return any(kind is Compilation for kind, _ in list(_watchers.values()))


def publish(event: Compilation | Refusal) -> None:
    for kind, seen in list(_watchers.values()):
        if isinstance(event, kind):
            seen.append(event)
