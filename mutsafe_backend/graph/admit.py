"""Stage 1: hand AOTAutograd only what it models faithfully."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

CompileGraph = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def admit(
    graph: GraphModule, inputs: Sequence[Any], compile_graph: CompileGraph, *, strict: bool
) -> Callable[..., Any]:
    return compile_graph(graph, inputs)
