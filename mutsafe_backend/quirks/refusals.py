"""Fixes that give the reason why a call cannot be compiled, or None if this one can."""

from collections.abc import Iterator
from typing import Any

from torch.autograd import Function
from torch.fx import Node

from ..compat.calls import call_name
from ..compat.dynamo import traced_code
from ..compat.operators import Operator
from ..footprint import Footprint


def given_out(node: Node) -> str | None:
    return None if node.kwargs.get("out") is None else f"torch loses a write of {call_name(node)} given `out`"


def quantizes(operator: Operator, named: dict[str, Any]) -> str:
    return f"{operator} makes a quantized tensor, which torch traces as a float tensor"


def normal_with_gaps(operator: Operator, named: dict[str, Any]) -> str | None:
    if Footprint.of(named["self"]).is_dense():
        return None
    return "normal_ fills a tensor with gaps, for which it draws other numbers than for a copy"


def idle_channel_shuffle(operator: Operator, named: dict[str, Any]) -> str | None:
    x = named["self"]
    if x.ndim > 2 and named["groups"] in (1, x.shape[1]) and x.is_contiguous():
        return f"{operator} moves no channel, and on CUDA then returns its input's memory undeclared"
    return None


def ignored_jvp(node: Node | None = None) -> str | None:
    """Name an autograd function with a `jvp` of its own, whose forward Dynamo has inlined in this frame."""
    traced = traced_code()
    for function in _subclasses(Function):
        if function.jvp is not Function.jvp and getattr(function.forward, "__code__", None) in traced:
            return f"Dynamo ignores the `jvp` of the autograd function {function.__name__}"
    return None


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
