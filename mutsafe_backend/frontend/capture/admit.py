"""Stage 1: compile only what AOTAutograd models faithfully."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch.fx import GraphModule, Node

from ...compat.aot import editable_copy
from ...compat.calls import call_name, nested_nodes
from ...compat.dynamo import guard_empty_hooks, is_on_another_stream, run_frame_in_python, synchronises
from ...quirks import Remedy, entries, find
from ..derivatives import transforms
from ..derivatives.autograd_functions import free_backward_bodies
from ..derivatives.hidden_paths import refusal_if_target_is_hidden
from ..refusals import Refusals, Unrepresentable
from ..source import locate_torch_modules, source_line
from .record import Traced
from .returned_views import Rebuild, split_off_views
from .torch_limits import refusal_if_torch_fails
from .trace import CompileGraph

# A frame must be compiled again if a module gains one of these. By default Dynamo drops the guards that would notice.
_HOOKS = ("._forward_pre_hooks", "._forward_hooks", "._backward_pre_hooks", "._backward_hooks")


@dataclass(frozen=True)
class Admitted:
    """Dynamo's graph as it was traced, without the views that `rebuild` makes afterwards, and compiled."""

    module: GraphModule
    rebuild: Rebuild | None
    traced: Traced


def admit(
    graph: GraphModule, inputs: Sequence[Any], compile_graph: CompileGraph, refusals: Refusals
) -> Admitted | Unrepresentable:
    def in_python(refusal: Unrepresentable) -> NoReturn:
        """Announce the refusal, and have Dynamo run the user's own function, since even its graph is wrong."""
        refusals.announce(refusal)
        run_frame_in_python(refusal.description)

    guard_empty_hooks(_HOOKS)
    free_backward_bodies(graph)
    locate_torch_modules(graph.graph)
    if switched := _first(graph, is_on_another_stream):
        in_python(Unrepresentable("it switches streams", source_line(switched)))
    if refused := _refusal_by_quirk(graph, Remedy.RUN_IN_PYTHON) or transforms.refusal_in_python(graph):
        in_python(refused)
    module, calls = editable_copy(graph), set(map(call_name, nested_nodes(graph)))
    for quirk in entries(Remedy.REWRITE_GRAPH):
        if any(map(quirk.covers, calls)):
            quirk.fix(module)
    if refused := _refusal_by_quirk(module, Remedy.REFUSE_CALL) or refusal_if_target_is_hidden(graph):
        return refused
    rebuild = split_off_views(module)
    try:
        traced = compile_graph(module, inputs, refusals)
    except Unrepresentable as refusal:
        return refusal
    except Exception as error:
        if limit := refusal_if_torch_fails(error, graph, inputs):
            return limit
        raise
    if traced.effects.written and (wait := _first(graph, synchronises)):
        # Updates of inputs come last in a pure graph, and so after the event that was to cover them.
        return Unrepresentable("it writes an input and synchronises a stream", source_line(wait))
    return Admitted(module, rebuild, traced)


def _first(module: GraphModule, test: Callable[[Node], bool]) -> Node | None:
    return next(filter(test, nested_nodes(module)), None)


def _refusal_by_quirk(module: GraphModule, remedy: Remedy) -> Unrepresentable | None:
    for node in nested_nodes(module):
        if (quirk := find(remedy, call_name(node))) and (reason := quirk.fix(node)):
            return Unrepresentable(reason, source_line(node))
    return None
