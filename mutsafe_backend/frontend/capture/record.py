"""What a trace finds out, as data from which its function can be built again."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ...compat.aot import GradientSource
from ...compat.aot_wrappers import Wrappers
from ..aot_graph import BoxedFunction
from ..derivatives.gradients import Keeping


@dataclass(frozen=True)
class Effects:
    """What a graph does to its inputs, by position. The strings are source lines."""

    written: Mapping[int, str]
    copied_back: Mapping[int, str]
    versioned: Sequence[int]  # The caller must bump these version counters.
    addressed: Mapping[int, str]
    read_outside: Sequence[int]
    differentiates: bool
    has_ordered_calls: bool  # It calls an operator with a declared effect, such as printing.
    # For the addressed inputs: the constant storage offsets, and the sizes of the storages that are read around them.
    offsets: Mapping[int, int]
    room: Mapping[int, int | None]


@dataclass(frozen=True)
class Traced:
    """A compiled graph. It is right for calls where no written input overlaps another, and no addressed one moves."""

    function: Callable[..., Sequence[Any]]
    examples: Sequence[Any]  # The inputs as traced, with Dynamo's symbols.
    effects: Effects


@dataclass(frozen=True)
class BackwardRecord:
    """How autograd calls a backward graph, whose variants are compiled and stored apart."""

    cut: str  # See `digest_of_cut`.
    slots: dict[int, int]  # Which of the autograd node's gradients each tangent is, if some may be absent.
    dense_tangents: Sequence[int]
    sources: Mapping[int, GradientSource]
    keeping: Keeping


@dataclass(frozen=True)
class Record:
    """All that `replay` needs. `forward` is what the later stages made of the forward or inference graph."""

    forward: BoxedFunction
    is_untracked: bool
    wrappers: Wrappers
    effects: Effects
    backward: BackwardRecord | None


def digest_of_cut(forward: GraphModule) -> str:
    """A digest that is equal for two forward graphs only if they save the same values in the same layouts."""
    numbers: dict[Node, int] = {}
    calls: list[Any] = []
    for node in forward.graph.nodes:
        if _only_relays(node):
            numbers[node] = numbers[node.all_input_nodes[-1]]
        else:
            numbers[node] = len(calls)
            calls.append((str(_name(node.target)), map_arg((node.args, node.kwargs), lambda each: [numbers[each]])))
    ends = [*forward.graph.find_nodes(op="placeholder"), *forward.graph.output_node().all_input_nodes]
    layouts = " ".join(map(_layout, ends))
    # A symbol that the trace makes, as for the size of a generator's state, has another name in each trace.
    symbols: dict[str, int] = {}
    layouts = re.sub(r"\b[su]\d+\b", lambda name: f"s{symbols.setdefault(name[0], len(symbols))}", layouts)
    return hashlib.sha256(repr((calls, layouts)).encode()).hexdigest()


def _only_relays(node: Node) -> bool:
    """Whether the node copies a value into its own layout, as after torch's cache has lost a storage offset."""
    return node.target is torch.ops.aten.copy.default and _layout(node) == _layout(node.all_input_nodes[-1])


def _layout(node: Node) -> str:
    value = node.meta.get("val")
    return repr((value.dtype, value.shape, value.stride())) if isinstance(value, Tensor) else ""


def _name(target: Any) -> Any:
    return getattr(target, "__name__", target)
