"""Tells a limit of AOTAutograd, for which a graph runs uncompiled, from a bug of ours, which must be seen."""

import re
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from ...compat import aot
from ...compat.dynamo import DynamoSignal
from ...errors import MutsafeError
from ..refusals import Unrepresentable
from ..source import first_line, source_line


def refusal_if_torch_fails(error: Exception, graph: GraphModule, inputs: Sequence[Any]) -> Unrepresentable | None:
    """The refusal for a failed compilation, if AOTAutograd alone fails in the same way on Dynamo's own graph."""
    if isinstance(error, MutsafeError | DynamoSignal):
        return None
    stock = aot.stock_error(graph, inputs)
    if stock is None or _summary(stock) != _summary(error):
        return None
    return Unrepresentable(f"AOTAutograd cannot trace it ({_summary(error)})", _line_of(stock, graph))


def refusal_of_gradient(error: Exception, graph: GraphModule) -> Unrepresentable:
    """The refusal for a gradient whose own backward pass cannot be traced, as when an operator has no such formula."""
    return Unrepresentable(f"tracing that fails ({_summary(error)})", _line_of(error, graph))


def _line_of(error: Exception, graph: GraphModule) -> str:
    names = re.findall(r"While executing %(\w+)", str(error))  # FX's interpreter adds this.
    culprit = next((node for node in graph.graph.nodes if node.name in names and "stack_trace" in node.meta), None)
    return source_line(culprit) if culprit else first_line(graph.graph)


def _summary(error: Exception) -> str:
    first_sentence = re.split(r"(?<=[.!])\s|\n", str(error).strip(), maxsplit=1)[0]
    return f"{type(error).__name__}: {first_sentence.rstrip('.')}"
