"""Compiles the gradients of one graph, each when it is first asked for."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import SymInt, Tensor
from torch.fx import GraphModule

from ...compat import aot
from ...compat.calls import call_name, nested_nodes
from ...compat.compile_lock import WouldDeadlock, compiling_apart
from ...compat.dynamo import without_float_restarts
from ...compat.fakes import FakeTensorMode, guards_allowed
from ...compat.operators import HigherOrderOperator
from ...compat.symbols import evaluated, expression_of
from ...compat.tensor_state import is_wrapper, storage_key
from ..aot_graph import AOTGraph, Function
from ..passes.mutation_check import updated_inputs
from ..refusals import LOCK_IS_HELD, Unrepresentable
from ..source import first_line, source_line
from .gradient_graph import gradient_graph
from .hidden_paths import requires_grad
from .numbering import Origin
from .residuals import Residuals

MOST_VARIANTS = 64  # The oldest is then forgotten.

# The backward passes of other higher-order operators cut the history of what they save.
_TRANSPARENT = ("autograd_function_apply", "tag_activation_checkpoint", "flat_apply", "register_hook")
# Autograd warns with these when a trace fails, which matters only if the gradient is differentiated.
_ANOMALY_REPORT = r"Error detected in|\s*Previous calculation was induced"


class Keeping(NamedTuple):
    """The inputs that each call keeps for its gradient: a history of each that is reached, and the numbers."""

    positions: Sequence[int]
    with_elements: Sequence[int]  # The places in that list of the tensors that are no bare histories yet.


@dataclass(frozen=True)
class Forward:
    """What the trace of a graph leaves for the traces of its gradients."""

    graph: GraphModule
    examples: Sequence[Any]  # NotImplemented stands for any that is not plain.
    fake_mode: FakeTensorMode
    grad_mode: bool
    settings: Callable[[], contextlib.AbstractContextManager[None]]
    origins: Sequence[Origin]
    written: Collection[int]
    reached: Sequence[int]  # The inputs that autograd's graph leads to.
    floats: Sequence[int]  # The inputs that hold a Python float.
    inherited: int  # So many inputs are histories already, since the graph is itself a gradient.
    backward: AOTGraph
    sources: Mapping[int, aot.GradientSource]  # By the position among the autograd node's gradients.
    private: Collection[int]  # The residuals that nobody else can write.

    @cached_property
    def integers(self) -> list[int]:
        return [position for position, example in enumerate(self.examples) if isinstance(example, SymInt)]

    @cached_property
    def keeping(self) -> Keeping:
        with_elements = [n for n, position in enumerate(self.reached) if position >= self.inherited]
        return Keeping([*self.reached, *self.integers, *self.floats], with_elements)

    @cached_property
    def opacity(self) -> Unrepresentable | None:
        """Why only AOTAutograd can run the backward graph, if that is so."""
        line = first_line(self.graph.graph)
        if not self.sources or not all(map(is_plain, (*self.examples, *self.backward.examples))):
            return Unrepresentable("it takes, saves or returns something other than plain tensors and numbers", line)
        if updated_inputs(self.backward.module):
            return Unrepresentable("its backward pass writes an input", line)
        return None


@dataclass(frozen=True)
class Pattern:
    """Which of the autograd node's gradients are given, which of those have a history, and which inputs need one."""

    slots: tuple[int, ...]
    require_grad: tuple[bool, ...]
    wanted: tuple[int, ...]


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | SymInt) or (bool(storage_key(value)) and not is_wrapper(value))


class Gradients:
    """The compiled gradients of one graph, by pattern. `compile_graph` traces, rebases and compiles one."""

    def __init__(
        self, forward: Forward, compile_graph: Callable[[GraphModule, Sequence[Any], Residuals], Function]
    ) -> None:
        self.forward, self._compile_graph = forward, compile_graph
        self._variants: dict[tuple[Pattern, tuple[int, ...]], Function | Unrepresentable] = {}

    def function_for(self, pattern: Pattern, integers: tuple[int, ...]) -> Function:
        """The gradient for a call that had these integer inputs. Raises Unrepresentable if there can be none."""
        variant = self._variant(pattern, ())
        if isinstance(variant, Unrepresentable) and integers:
            # Some formulas take no symbolic sizes, or need a guard, which Dynamo no longer accepts.
            variant = self._variant(pattern, integers)
        if isinstance(variant, Unrepresentable):
            raise variant.without_frames()
        return variant

    def _variant(self, pattern: Pattern, integers: tuple[int, ...]) -> Function | Unrepresentable:
        """The gradient for all sizes if `integers` is empty, and otherwise for those alone."""
        if variant := self._variants.get((pattern, integers)):
            return variant
        try:
            return compiling_apart(self.forward.fake_mode, partial(self._add, pattern, integers))
        except WouldDeadlock:
            raise Unrepresentable(LOCK_IS_HELD, first_line(self.forward.graph.graph)) from None

    def _add(self, pattern: Pattern, integers: tuple[int, ...]) -> Function | Unrepresentable:
        key, mode = (pattern, integers), self.forward.fake_mode
        if key not in self._variants:  # Another thread may have compiled it while this one waited.
            if len(self._variants) >= MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            try:
                with (
                    self.forward.settings(),
                    guards_allowed(mode, False),
                    without_float_restarts(mode),
                    warnings.catch_warnings(),
                ):
                    warnings.filterwarnings("ignore", _ANOMALY_REPORT)
                    self._variants[key] = self._compile(pattern, dict(zip(self.forward.integers, integers)))
            except Unrepresentable as refusal:
                self._variants[key] = refusal.without_frames()
        return self._variants[key]

    def _compile(self, pattern: Pattern, given: Mapping[int, int]) -> Function:
        forward = self.forward
        for node in nested_nodes(forward.graph):
            is_opaque = isinstance(node.target, HigherOrderOperator) and call_name(node) not in _TRANSPARENT
            if is_opaque and requires_grad(node):
                raise Unrepresentable(f"torch has no second derivative of {call_name(node)}", source_line(node))
        # A symbol that the trace has specialised keeps that value, for Dynamo does not guard a storage offset.
        symbols = ((expression_of(forward.examples[position]), value) for position, value in given.items())
        sizes = {symbol: value for symbol, value in symbols if symbol.is_Symbol}
        saved = forward.backward.examples[: -len(forward.backward.tangents)]
        tangents = dict(zip(forward.sources, forward.backward.examples[len(saved) :]))

        def example(value: Any, has_history: bool) -> Any:
            if isinstance(value, Tensor):
                return aot.fake_like(value, partial(evaluated, sizes=sizes)).requires_grad_(has_history)
            return evaluated(value, sizes)

        examples = [example(each, getattr(each, "requires_grad", False)) for each in forward.examples]
        for position in forward.floats:
            examples[position] = forward.examples[position]  # It knows the symbol for its value.
        examples += [example(each, False) for each in saved]
        examples += [example(tangents[slot], flag) for slot, flag in zip(pattern.slots, pattern.require_grad)]
        integers = {n: each for n, each in enumerate(examples) if isinstance(each, int)}
        graph = gradient_graph(
            forward.graph,
            grad_mode=forward.grad_mode,
            written=forward.written,
            constants={n: value for n, value in integers.items() if n in forward.integers},
            residuals=len(saved),
            sources=[forward.sources[slot] for slot in pattern.slots],
            wanted=pattern.wanted,
        )
        first = len(forward.examples)
        private = [first + n for n in forward.private]
        residuals = Residuals(first, private, forward.floats, forward.origins, forward.backward.module, sizes, integers)
        # AOTAutograd would make a new symbol of an integer.
        return self._compile_graph(graph, [None if isinstance(each, int) else each for each in examples], residuals)
