"""Finds the line of the user's program that a node came from."""

import functools
import os
import re
from types import SimpleNamespace
from typing import cast

import torch
from torch.fx import Graph, Node
from torch.fx.traceback import get_current_meta

_FRAME = re.compile(r'File "(?P<file>[^"\n]+)", line (?P<line>\d+)[^\n]*(?:\n(?!\s*File ")[ \t]+(?P<code>[^\n]*))?')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_UNKNOWN = "an unknown line"


class SourceLine(str):
    """The text `file:line: code`. By this type the graph cache finds the lines in an entry, which may have moved."""


def source_line(node: Node) -> str:
    """The node's `file:line: code`, from the innermost frame outside torch, or torch's own if there is no other."""
    return _innermost_line(node.meta.get("stack_trace") or "")


def innermost_frame(node: Node) -> str:
    """The part of a node's stack trace that `source_line` reads."""
    frame = _innermost_frame(node.meta.get("stack_trace") or "")
    return frame[0] if frame else ""


@functools.lru_cache(maxsize=4096)  # Every piece of an operator, and its backward, carries the same trace.
def _innermost_line(stack_trace: str) -> str:
    if not (frame := _innermost_frame(stack_trace)):
        return _UNKNOWN
    place = f"{frame['file']}:{frame['line']}"
    return SourceLine(f"{place}: {frame['code']}" if frame["code"] else place)


def _innermost_frame(stack_trace: str) -> re.Match[str] | None:
    frames = list(_FRAME.finditer(stack_trace))[::-1]
    return next((frame for frame in frames if not is_in_torch(frame["file"])), next(iter(frames), None))


def locate_torch_modules(graph: Graph) -> None:
    """Place each node that has no frame, as in a bare `nn.Sequential`, at the `forward` of its module."""
    for node in graph.nodes:
        if not node.meta.get("stack_trace") and (modules := node.meta.get("nn_module_stack")):
            _, kind = list(modules.values())[-1]
            if code := getattr(getattr(kind, "forward", None), "__code__", None):
                place = f'File "{code.co_filename}", line {code.co_firstlineno}'
                node.meta["stack_trace"] = f"  {place}, in forward\n    {kind.__name__}.forward"


def is_in_torch(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER)


def first_line(graph: Graph) -> str:
    """The user's line for the graph's first call, for what concerns the graph as a whole."""
    calls = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
    return source_line(next((node for node in calls if node.meta.get("stack_trace")), calls[0]))


def traced_line() -> str:
    """The user's line for the operator that is being traced."""
    return source_line(cast(Node, SimpleNamespace(meta=get_current_meta())))
