"""Tells what a call in Dynamo's graph writes and aliases. Such a call is a Python function, with no schema."""

import functools
import inspect
from types import FunctionType

import torch
from torch.fx import Node, map_arg

from ...compat.calls import call_name, is_numpy_call
from ...compat.operators import Operator, overloads_of
from ...compat.schemas import has_kernel, is_view, written_parameters
from ...quirks import Remedy, find
from .custom_operators import has_own_rule

_MODULES = (
    *("torch", "torch._C._autograd", "torch._C._fft", "torch._C._linalg", "torch._C._nn", "torch._C._special"),
    *("torch._ops.aten", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator", "builtins"),
)
_AUGMENTED_ASSIGNMENTS = frozenset(
    {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "ilshift", "irshift"}
)
# Calls that may return an argument or a view of one, although no schema of that name says so.
_UNDECLARED_ALIASES = frozenset(
    {
        *("getitem", "getattr", "_get_data_attr"),
        *("atleast_1d", "atleast_2d", "atleast_3d", "dropout", "type", "type_as", "cpu", "cuda"),
        *("double", "float", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"),
        *("asarray", "ascontiguousarray", "astype", "expand_dims", "rollaxis", "array_split"),
    }
)
# View calls that take only the shapes and types of their further tensors, and read no numbers from them.
_MODELLED_VIEWS = frozenset(
    {
        *("view_as", "reshape_as", "expand_as", "type_as", "to", "broadcast_tensors", "meshgrid"),
        *("atleast_1d", "atleast_2d", "atleast_3d"),
    }
)
# Calls whose results can depend on where in its storage a tensor starts.
_ADDRESSING = frozenset(
    {
        *("as_strided", "as_strided_", "as_strided_copy", "storage_offset", "sym_storage_offset"),
        *("as_strided_scatter", "slice_scatter", "select_scatter", "diagonal_scatter"),
    }
)
# Dynamo's own wrappers around a user's function that it has not traced.
_OPAQUE = ("flat_apply", "trampoline_autograd_apply")


def may_return_alias(node: Node) -> bool:
    """Whether the real call may return an alias. Shared example values do not tell, as fake kernels take short cuts."""
    if not (node.op == "call_method" or getattr(node.target, "__module__", None) in _MODULES or is_numpy_call(node)):
        return False
    name = call_name(node)
    declared = not name.startswith("_") and any(map(is_view, _overloads(name)))
    return bool(declared or name in _UNDECLARED_ALIASES or find(Remedy.SAFE_VIEW, name) or written_operands(node))


def takes_tensors_as_models(view: Node) -> bool:
    return call_name(view) in _MODELLED_VIEWS


def may_address_storage(node: Node) -> bool:
    """Whether the call may depend on a storage offset. So may any whose body Dynamo has not traced."""
    if is_custom_call(node):
        return any(has_kernel(operator, "CompositeImplicitAutograd") for operator in overloads_of(node.target))
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    is_users = node.op == "call_function" and package not in ("torch", "_operator", "builtins", "math")
    return is_users or call_name(node) in _OPAQUE or call_name(node) in _ADDRESSING


def is_custom_call(node: Node) -> bool:
    return bool(operators := overloads_of(node.target)) and not has_own_rule(operators[0])


def written_operands(node: Node) -> list[Node]:
    """The nodes whose tensors a call may write. For a custom operator that writes any, that is every operand."""
    if is_custom_call(node):
        return node.all_input_nodes if any(map(written_parameters, overloads_of(node.target))) else []
    name = call_name(node)
    written: list[Node] = []
    if _is_told_inplace(node) or name.endswith(("_", "setitem")) or name in _AUGMENTED_ASSIGNMENTS:
        map_arg(node.args[:1], written.append)
    map_arg(node.kwargs.get("out"), written.append)
    return written


def _is_told_inplace(node: Node) -> bool:
    """Whether a function of `torch.nn.functional` gets `inplace=True`, which modules also pass by position."""
    names = inspect.signature(node.target).parameters if isinstance(node.target, FunctionType) else ()
    return dict(zip(names, node.args), **node.kwargs).get("inplace") is True


def changes_metadata(node: Node) -> bool:
    """Whether the call changes its first argument's shape, strides, storage or `requires_grad`."""
    name = call_name(node)
    return name in ("requires_grad_", "shallow_copy_data_") or (
        name.endswith("_") and any(torch.Tag.inplace_view in overload.tags for overload in _overloads(name))
    )


@functools.cache
def _overloads(name: str) -> tuple[Operator, ...]:
    return () if name.startswith("__") else tuple(overloads_of(getattr(torch.ops.aten, name, None)))
