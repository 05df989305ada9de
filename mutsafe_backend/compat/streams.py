"""How Dynamo's graphs record a program's use of streams."""

from typing import NoReturn

from torch._dynamo.exc import SkipFrame
from torch.fx import Node


def is_on_another_stream(node: Node) -> bool:
    """`with stream:` leaves only a note on the nodes, which the graph ignores when it runs."""
    return node.meta.get("custom", {}).get("stream") is not None


def synchronises(node: Node) -> bool:
    packet = getattr(node.target, "overloadpacket", node.target)
    return getattr(packet, "_qualified_op_name", "").startswith("streams::")


def run_frame_in_python(reason: str) -> NoReturn:
    raise SkipFrame(reason)
