"""How Dynamo's graphs record a program's use of streams."""

from typing import NoReturn

from torch._dynamo.exc import SkipFrame
from torch.fx import Graph, Node


def first_on_another_stream(graph: Graph) -> Node | None:
    """`with stream:` leaves only a note on the nodes, which the graph ignores when it runs."""
    return next((node for node in graph.nodes if node.meta.get("custom", {}).get("stream") is not None), None)


def first_synchronisation(graph: Graph) -> Node | None:
    return next((node for node in graph.nodes if _qualified_name(node).startswith("streams::")), None)


def _qualified_name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", node.target), "_qualified_op_name", "")


def run_frame_in_python(reason: str) -> NoReturn:
    raise SkipFrame(reason)
