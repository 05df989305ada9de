"""Traces a decomposition into a pure graph, once for each signature of a call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from ...compat.fakes import GuardNeeded, is_strided, on_storage
from ...compat.pure_trace import trace_pure
from ...errors import DecompositionError
from ...quirks import Remedy, find
from ..source import source_line


@dataclass(frozen=True)
class Decomposition:
    operator: Any
    function: Callable[..., Any]

    def refusal(self, node: Node, reason: str) -> DecompositionError:
        name = getattr(self.function, "__name__", repr(self.function))
        return DecompositionError(
            f"the decomposition {name} of {self.operator} {reason}; the operator is called at {source_line(node)}"
        )


class _Declined(Exception):
    """Raised when a decomposition returns NotImplemented, which is torch's way of keeping the operator."""


def trace_decomposition(decomposition: Decomposition, node: Node) -> GraphModule | None:
    """A pure graph from `node.all_input_nodes` to the results of `node`, or None to keep the operator."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(inputs, values)).__getitem__)
        try:
            result = decomposition.function(*map(_editable, args), **{name: _editable(v) for name, v in kwargs.items()})
        except GuardNeeded:
            raise
        except Exception as error:
            raise decomposition.refusal(node, f"raised {type(error).__name__}: {error}") from error
        if result is NotImplemented:
            raise _Declined
        return list(result) if isinstance(result, tuple) else result  # A named tuple would be traced as a call.

    try:
        traced, written = trace_pure(call, [_own_copy(each.meta["val"]) for each in inputs], _substitute)
    except _Declined:
        return None
    if written:
        name = _parameter_holding(inputs[written[0]], node)
        raise decomposition.refusal(node, f"writes its argument {name!r}, which the operator does not; write a clone")
    return traced


def _substitute(operator: Any) -> Callable[..., Any]:
    """What functionalization is shown in place of an operator that it would get wrong."""
    if quirk := find(Remedy.SAFE_VIEW, operator):
        return quirk.fix(operator)
    return quirk.fix if (quirk := find(Remedy.SUBSTITUTE, operator)) else operator


def signature(node: Node) -> Hashable:
    """A key that is equal for two calls of one operator that a decomposition cannot tell apart."""
    inputs = node.all_input_nodes
    # Constants go in as text, because 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    constants = repr(map_arg((node.args, node.kwargs), lambda each: f"%{inputs.index(each)}"))
    return constants, tuple(_describe(each.meta["val"]) for each in inputs)


def _describe(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        layout = repr((tuple(value.shape), value.stride(), value.storage_offset())) if is_strided(value) else id(value)
        return value.dtype, value.device, value.is_conj(), value.is_neg(), layout
    return repr(value) if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | int | float) else id(value)


def _own_copy(value: Any) -> Any:
    """A new fake tensor like `value`. The tracer would merge inputs that are one object, and fold a known value."""
    if not isinstance(value, torch.Tensor):
        return value
    return on_storage(value, value) if is_strided(value) else value.detach()


def _parameter_holding(argument: Node, node: Node) -> str:
    names = [parameter.name for parameter in node.target._schema.arguments]  # type: ignore[union-attr]
    given = dict(zip(names, node.args), **node.kwargs)
    return next(name for name, value in given.items() if argument in (value if isinstance(value, list) else [value]))


def _editable(argument: Any) -> Any:
    """An argument with FX's frozen list thawed, since the dispatcher would give a decomposition an ordinary one."""
    return list(argument) if isinstance(argument, list) else argument
