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
    names = re.findall(r"While executing %(\w+)", str(stock))  # FX's interpreter adds this.
    culprit = next((node for node in graph.graph.nodes if node.name in names), None)
    line = source_line(culprit) if culprit else first_line(graph.graph)
    return Unrepresentable(f"AOTAutograd cannot trace it ({_summary(error)})", line)


def _summary(error: Exception) -> str:
    first_sentence = re.split(r"(?<=[.!])\s|\n", str(error).strip(), maxsplit=1)[0]
    return f"{type(error).__name__}: {first_sentence.rstrip('.')}"
