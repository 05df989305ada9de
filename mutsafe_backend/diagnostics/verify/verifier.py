"""Compares a graph's calls with eager while the program runs.

A checked call first has a dry run on copies, eagerly and compiled, forward and backward. Only then does it run on the
caller's tensors, so they get each update once, and none from a graph that is wrong.
"""

import functools
import itertools
import shlex
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ...compat.aot import plain_function
from ...compat.calls import nested_nodes
from ...compat.inspection import held_tensors, is_under_transform
from ...compat.tensor_state import FakeTensor, inner_tensors
from ...errors import MismatchError, warn
from ...frontend.aot_graph import BoxedFunction
from ...frontend.capture.record import Effects
from ...options import Options
from ..journal import log
from ..record import Captured, Compilation
from ..sandbox.comparison import compare
from ..sandbox.observation import observe
from .divergence import first_divergence
from .dynamo_graph import with_eager_checkpoints, with_held_tensors_as_arguments
from .reproducer import write_reproducer

_NO_CULPRIT = "No kernel was seen to diverge from the graph it was made from. Suspect tracing or a decomposition."
_WAS_STORED = "The graph came from the cache, and has been removed from it. The next run names the kernel."


class Verifier:
    def __init__(self, graph: GraphModule, captured: Captured, options: Options, discard: Callable[[], None]) -> None:
        """`discard` takes the graph out of the cache."""
        self._graph, self._captured, self._options, self._discard = graph, captured, options, discard
        self._has_watched = False
        self._calls = itertools.count(1)
        self._obstacle = _obstacle_in(graph) if options.verify else None
        self._warned: set[str] = set()
        self._culprits: list[str] | None = None  # A list while a mismatch is being traced to its kernel.

    def watched(self, compilation: Compilation) -> BoxedFunction:
        """Wraps a compiled AOT graph, so that after a mismatch a call looks for the first kernel that diverges."""
        run = compilation.run
        if not self._options.verify:
            return run
        self._has_watched = True

        def call(inputs: list[Any]) -> Sequence[Any]:
            if self._culprits == [] and (culprit := first_divergence(compilation, inputs, self._options)):
                self._culprits = [culprit]
            return run(inputs)

        return call

    def checked(self, compiled: Callable[..., Any], effects: Effects | None) -> Callable[..., Any]:
        """Wraps the compiled form of Dynamo's graph, so that its first calls are compared with eager."""
        if not self._options.verify:
            return compiled
        if effects and effects.has_ordered_calls:
            self._obstacle = "it has an effect, such as printing, that must happen only once"

        def call(*arguments: Any) -> Any:
            # DDP makes one call on fake tensors while it compiles.
            is_real = not any(isinstance(tensor, FakeTensor) for tensor in inner_tensors(arguments))
            if is_real and (number := next(self._calls)) <= self._options.verify:
                self._check(compiled, arguments, number)
            return compiled(*arguments)

        return call

    @functools.cached_property
    def _eager_graph(self) -> GraphModule:
        return with_eager_checkpoints(self._graph)

    def _check(self, compiled: Callable[..., Any], arguments: Sequence[Any], number: int) -> None:
        held = list(held_tensors(self._graph).values())
        if obstacle := self._obstacle or _obstacle_among([*held, *arguments]):
            return self._skip(obstacle)
        inputs: dict[str, Any] = {}
        for name, item in zip(self._captured.input_names, [*map(Tensor.detach, held), *arguments], strict=True):
            inputs[f"{name} (input {len(inputs)})" if name in inputs else name] = item
        eager, candidate = (
            with_held_tensors_as_arguments(plain_function(self._eager_graph), held),
            with_held_tensors_as_arguments(compiled, held),
        )
        comparison = compare(eager, candidate, inputs)
        if not comparison.is_repeatable:
            return self._skip("eager does not repeat itself on it")
        title = f"call {number} of graph {self._captured.number}"
        if not comparison.difference:
            return log.info("%s matches eager", title)
        self._discard()
        self._culprits = []
        observe(candidate, inputs, order=comparison.order)
        culprits, self._culprits = self._culprits, None
        lines = [
            f"{title} differs from eager: {comparison.difference}",
            *(culprits or [_NO_CULPRIT if self._has_watched else _WAS_STORED]),
        ]
        try:
            named_arguments = dict(list(inputs.items())[len(held) :])
            script = write_reproducer(self._eager_graph, named_arguments, self._options, comparison.difference)
            lines.append(f"To reproduce it: python {shlex.quote(str(script))}")
        except Exception as error:  # Whatever it is, the mismatch matters more.
            lines.append(f"No reproducer could be written: {error}")
        raise MismatchError("\n".join(lines))

    def _skip(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warn(f"graph {self._captured.number} is not verified, because {reason}")


def _targets(graph: GraphModule) -> str:
    targets = {node.target for node in nested_nodes(graph) if node.op == "call_function"}
    return " ".join(f"{getattr(target, '__module__', '')} {target}" for target in targets)


def _obstacle_in(graph: GraphModule) -> str | None:
    """Why the graph cannot be verified, if it has collectives.

    Each process makes as many dry runs as its own numbers call for, so the processes would fall out of step.
    """
    communicates = any(word in _targets(graph) for word in ("c10d", "torch.distributed"))
    return "it communicates with other processes" if communicates else None


def _obstacle_among(arguments: Sequence[Any]) -> str | None:
    for argument in arguments:
        if isinstance(argument, torch.ScriptObject) or type(argument).__module__.startswith("torch.distributed"):
            return f"it takes a {type(argument).__name__}, which cannot be copied for a dry run"
    if is_under_transform():
        return "it runs under compiled autograd or a torch.func transform"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    return None
