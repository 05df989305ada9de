"""What a trace finds out, as data from which its function can be built again."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, map_arg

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
    numbers = {node: number for number, node in enumerate(forward.graph.nodes)}
    calls = [(str(_name(n.target)), map_arg((n.args, n.kwargs), lambda each: [numbers[each]])) for n in numbers]
    ends = [*forward.graph.find_nodes(op="placeholder"), *forward.graph.output_node().all_input_nodes]
    values = (node.meta.get("val") for node in ends)
    layouts = repr([(each.dtype, each.shape, each.stride()) for each in values if isinstance(each, Tensor)])
    # A symbol that the trace makes, as for the size of a generator's state, has another name in each trace.
    symbols: dict[str, int] = {}
    layouts = re.sub(r"\b[su]\d+\b", lambda name: f"s{symbols.setdefault(name[0], len(symbols))}", layouts)
    return hashlib.sha256(repr((calls, layouts)).encode()).hexdigest()


def _name(target: Any) -> Any:
    return getattr(target, "__name__", target)
