"""The AOT graph, which tracing and partitioning hand to the later stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.fx import GraphModule, Node

from ..compat.min_cut import is_tangent

Function = Callable[..., Sequence[Any]]
# Takes the inputs as a list and empties it, so that each can be freed after its last use.
BoxedFunction = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class AOTGraph:
    """An ATen graph from AOTAutograd: forward, backward, inference, or the body of a higher-order operator."""

    kind: Literal["inference", "forward", "backward", "subgraph"]
    module: GraphModule
    # Source lines of the writes to inputs that AOTAutograd copies back itself, by input position.
    copied_back: tuple[tuple[int, str], ...] = ()
    # The positions of saved tensors that nothing is expected to need after this graph.
    donated: frozenset[int] = frozenset()
    # How many outputs of a forward graph are results. The rest are only saved for backward.
    results: int | None = None
    # It is the gradient of another graph, and autograd calls it.
    is_gradient: bool = False

    @property
    def is_entry(self) -> bool:
        """Whether a call of Dynamo's graph starts here, so that its guards have checked the layouts of the inputs."""
        return self.kind in ("inference", "forward") and not self.is_gradient

    @property
    def examples(self) -> list[Any]:
        """The fake values of the inputs."""
        return [node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")]

    @property
    def tangents(self) -> dict[int, Node]:
        """The gradients that a backward graph is given, by position."""
        inputs = self.module.graph.find_nodes(op="placeholder") if self.kind == "backward" else ()
        return {position: node for position, node in enumerate(inputs) if is_tangent(node)}
