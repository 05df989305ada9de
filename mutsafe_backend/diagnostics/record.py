"""The record of one compiled half, for whoever is watching."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import GraphModule

from ..codegen.launcher import Launcher
from ..graph.half import Half
from ..ir.plan import Plan
from ..ir.program import Program
from ..schedule import Fused


@dataclass(frozen=True)
class Compilation:
    half: Half
    decomposed: GraphModule
    lowered: Program
    fused: Fused
    plan: Plan
    launcher: Launcher


# Not thread-local: autograd compiles a backward half on a thread of its own.
_watchers: dict[int, list[Compilation]] = {}


@contextlib.contextmanager
def recording() -> Iterator[list[Compilation]]:
    """Collects every half that is compiled meanwhile."""
    seen: list[Compilation] = []
    _watchers[id(seen)] = seen
    try:
        yield seen
    finally:
        del _watchers[id(seen)]


def publish(compilation: Compilation) -> None:
    for seen in list(_watchers.values()):
        seen.append(compilation)
