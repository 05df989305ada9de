"""Value numbering across traces: two nodes get the same number if they compute the same elements in the same way."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...compat.min_cut import is_tangent, traced_in_backward
from ...compat.schemas import STORAGE_READERS
from ...compat.symbols import evaluated
from ..passes.rng_ordering import may_use_rng

aten = torch.ops.aten

ORIGIN = "mutsafe_origin"

_COPIES = (aten.alias.default, aten.detach.default, aten.clone.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
# A trace with static sizes leaves out some of these that one with symbols has.
_IDLE_IF_ALIKE = (*_RESHAPES, aten.expand.default, aten.slice.Tensor)
_OVERWRITES = (aten.copy.default, aten.slice_scatter.default)  # Of all elements, if the source has as many.


@dataclass(eq=False, slots=True)
class Origin:
    """A node as it was traced. Its copies carry this in their `meta`, through the passes and the partitioner."""

    node: Node
    target: Any  # For an input, its position.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    value: Any
    in_backward: bool
    is_repeatable: bool


def record_origins(graph: Graph, tokens: int) -> list[Origin]:
    """Note how each node was traced. The numbers are worked out only for a second derivative."""
    origins = []
    for position, node in enumerate(graph.nodes, -tokens):  # The tokens of effects come before the inputs.
        target = position if node.op == "placeholder" else node.target
        in_backward = is_tangent(node) or traced_in_backward(node)
        origin = Origin(node, target, node.args, node.kwargs, node.meta.get("val"), in_backward, not may_use_rng(node))
        origins.append(origin)
        node.meta[ORIGIN] = origin
    return origins


class Numbering:
    """Numbers the values of traces whose programs begin alike. `sizes` has the symbols that are constants in any."""

    def __init__(self, sizes: Mapping[Any, int], *traces: Sequence[Origin]) -> None:
        self._sizes = sizes
        self._table: dict[Hashable, int] = {}
        self._numbers: dict[Node, Hashable] = {}
        for trace in traces:
            self._values = {origin.node: origin.value for origin in trace}
            repeats: Counter[Hashable] = Counter()
            for origin in trace:
                self._numbers[origin.node] = self._number(origin, repeats)

    def __getitem__(self, origin: Origin) -> Hashable:
        return self._numbers[origin.node]

    def _number(self, origin: Origin, repeats: Counter[Hashable]) -> Hashable:
        target, args, value = origin.target, origin.args, origin.value
        if isinstance(value, torch.SymInt):
            return self._key(value)
        if origin.in_backward and origin.node.op != "call_function":
            return origin  # The next trace has another input at this position, or another constant of this name.
        if target in _COPIES or (target in _IDLE_IF_ALIKE and self._is_like(args[0], value)):
            return self._numbers[args[0]]
        if target in _OVERWRITES and self._is_like(args[1], value):
            return self._numbers[args[1]]
        if target in _RESHAPES:
            target, args = aten.view.default, (args[0], value.shape)
        if target in STORAGE_READERS:
            source = self._values[args[0]]
            args = (*args, source.stride(), source.storage_offset())
        key: Hashable = (target, self._key(args), self._key(origin.kwargs))
        if not origin.is_repeatable:
            repeats[key] += 1
            key = key, repeats[key]
        return self._table.setdefault(key, len(self._table))

    def _is_like(self, operand: Any, result: Tensor) -> bool:
        value = self._values.get(operand)
        return isinstance(value, Tensor) and all(
            self._key(getattr(value, name)) == self._key(getattr(result, name)) for name in ("shape", "dtype", "device")
        )

    def _key(self, argument: Any) -> Hashable:
        if isinstance(argument, Node):
            return self._numbers[argument]
        if isinstance(argument, Mapping):
            return tuple((name, self._key(value)) for name, value in sorted(argument.items()))
        if isinstance(argument, list | tuple):
            return tuple(map(self._key, argument))
        # As text, since 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
        return repr(evaluated(argument, self._sizes))
