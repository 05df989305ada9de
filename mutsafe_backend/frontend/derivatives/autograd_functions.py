"""Makes the backward of an autograd function differentiable again. Dynamo traces it under `no_grad`."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule, Node

from ...compat.calls import call_name
from ...compat.dynamo import set_grad_enabled, traced_code
from ..source import source_line
from .histories import undifferentiable

_GRAD_MODES = {"no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled", "inference_mode"}
_DECORATORS = {once_differentiable(abs).__code__, torch.no_grad()(lambda: None).__code__}


def free_backward_bodies(graph: GraphModule) -> None:
    """Have each backward run in its caller's grad mode, as in eager. If it may set its own, a second derivative raises.

    Dynamo's graph has no trace of a `no_grad` that the backward enters itself, so its code is searched for one.
    """
    for module in graph.modules():
        for call in module.graph.nodes if isinstance(module, GraphModule) else ():
            if call_name(call) == "autograd_function_apply":
                body = getattr(module, call.args[1].target)
                switches = body.graph.find_nodes(op="call_function", target=set_grad_enabled)
                is_refused = body.graph.find_nodes(op="call_function", target=_without_history)
                if not is_refused and (len(switches) > 2 or _may_use_grad_mode(body, call)):
                    _refuse_history(body, source_line(call))
                for switch in switches:
                    body.graph.erase_node(switch)
                body.recompile()


def _may_use_grad_mode(body: GraphModule, call: Node) -> bool:
    functions = {name for node in body.graph.nodes for name in _functions(node)} - _functions(call)
    return any(
        code in _DECORATORS or (code.co_name in {"backward", *functions} and _GRAD_MODES.intersection(code.co_names))
        for code in traced_code()
    )


def _functions(node: Node) -> set[str]:
    return set(re.findall(r", line \d+, in (\S+)", node.meta.get("stack_trace") or ""))


def _refuse_history(body: GraphModule, line: str) -> None:
    graph, output = body.graph, body.graph.output_node()
    with graph.inserting_before(output):
        output.args = (
            graph.call_function(_without_history, (output.args[0], graph.find_nodes(op="placeholder"), line)),
        )


def _without_history(gradients: Sequence[Any], sources: Sequence[Any], line: str) -> tuple[Any, ...]:
    """Saved artifacts name this function, so it stays here."""
    if not torch.is_grad_enabled():
        return tuple(gradients)
    reason = f"the backward of an autograd function is `once_differentiable` or sets the grad mode, at {line}"
    return undifferentiable(gradients, sources, reason)
