"""What can be told from the target of a call in Dynamo's graph, which still speaks torch's Python interface."""

import functools
import inspect
from types import FunctionType

import torch
from torch._dynamo.utils import (
    numpy_attr_wrapper,
    numpy_method_wrapper,
    numpy_operator_wrapper,
    numpy_to_tensor_wrapper,
)
from torch.fx import Node, map_arg

from .functionalization import has_own_rule, is_view, written_parameters
from .operators import Operator, OperatorPacket

_MODULES = (
    *("torch", "torch._C._autograd", "torch._C._fft", "torch._C._linalg", "torch._C._nn", "torch._C._special"),
    *("torch._ops.aten", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator", "builtins"),
)

_NUMPY_WRAPPERS = (numpy_method_wrapper, numpy_operator_wrapper, numpy_to_tensor_wrapper)

_AUGMENTED_ASSIGNMENTS = frozenset(
    {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "ilshift", "irshift"}
)

# Calls that may return an argument or a view of one, although no schema of that name says so.
_UNDECLARED_ALIASES = frozenset(
    {
        *("getitem", "getattr", "_get_data_attr", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),
        *("atleast_1d", "atleast_2d", "atleast_3d", "dropout", "type", "type_as", "cpu", "cuda"),
        *("double", "float", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"),
        *("asarray", "ascontiguousarray", "astype", "expand_dims", "rollaxis", "array_split"),
    }
)


def call_name(node: Node) -> str:
    """The name of the method or function, without namespace or overload. Empty if the node is no call."""
    if node.op == "call_method":
        return str(node.target)
    if _is_numpy_call(node):
        name: str = getattr(node.target, "__name__", "")
        return "getattr" if node.target is numpy_attr_wrapper else name.removeprefix("wrapped_")
    target = node.target.overloadpacket if isinstance(node.target, Operator) else node.target
    return getattr(target, "__name__", "") if node.op == "call_function" else ""


def _is_numpy_call(node: Node) -> bool:
    """Dynamo turns NumPy's functions, methods, operators and attributes into calls of its own on tensors."""
    return node.target is numpy_attr_wrapper or isinstance(node.target, _NUMPY_WRAPPERS)


def may_return_alias(node: Node) -> bool:
    """Whether to believe example values that share memory. Fake kernels take short cuts that real ones do not."""
    if not (node.op == "call_method" or getattr(node.target, "__module__", None) in _MODULES or _is_numpy_call(node)):
        return False
    name = call_name(node)
    declared = not name.startswith("_") and any(map(is_view, _overloads(name)))
    return declared or name in _UNDECLARED_ALIASES or bool(written_operands(node))


def takes_tensors_as_models(view: Node) -> bool:
    """Whether a view call looks only at the shapes and types of its further tensors, and not at their numbers."""
    name = call_name(view)
    return name.endswith("_as") or name.startswith("atleast") or name in ("to", "broadcast_tensors", "meshgrid")


def is_custom_call(node: Node) -> bool:
    return bool(operators := _operators(node)) and not has_own_rule(operators[0])


def written_operands(node: Node) -> list[Node]:
    """For a custom operator that writes, every operand."""
    if is_custom_call(node):
        return node.all_input_nodes if any(map(written_parameters, _operators(node))) else []
    name = call_name(node)
    written: list[Node] = []
    if _is_told_inplace(node) or name.endswith(("_", "setitem")) or name in _AUGMENTED_ASSIGNMENTS:
        map_arg(node.args[:1], written.append)
    map_arg(node.kwargs.get("out"), written.append)
    return written


def is_mistraced_with_out(node: Node) -> bool:
    """Given `out`, torch's trace of the one never fills it, and that of the other hides its write to the statistics."""
    return call_name(node) in ("linalg_matrix_rank", "native_batch_norm") and node.kwargs.get("out") is not None


def _is_told_inplace(node: Node) -> bool:
    """Modules pass `inplace` to `torch.nn.functional` by keyword or by position."""
    names = inspect.signature(node.target).parameters if isinstance(node.target, FunctionType) else ()
    return dict(zip(names, node.args), **node.kwargs).get("inplace") is True


def changes_metadata(node: Node) -> bool:
    """Whether the call changes its first argument's shape, strides, storage or `requires_grad`."""
    name = call_name(node)
    return name in ("requires_grad_", "shallow_copy_data_") or (
        name.endswith("_") and any(torch.Tag.inplace_view in overload.tags for overload in _overloads(name))
    )


def _operators(node: Node) -> list[Operator]:
    if isinstance(node.target, OperatorPacket):
        return [getattr(node.target, each) for each in node.target.overloads()]
    return [node.target] if isinstance(node.target, Operator) else []


@functools.cache
def _overloads(name: str) -> tuple[Operator, ...]:
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    return tuple(getattr(packet, each) for each in packet.overloads()) if isinstance(packet, OperatorPacket) else ()
