"""Operators that stay library calls, with what they return, borrow and write."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..compat.fakes import is_strided, values_of
from ..compat.higher_order import OPERATOR_WRAPPERS, triton_kernel_functional, triton_kernel_mutation
from ..compat.operators import HigherOrderOperator, Operator
from ..compat.schemas import is_builtin, is_seeded
from ..compat.tensor_state import storage_key
from ..ir.layout import Layout
from ..ir.program import Path, Returned, flatten, subject
from ..ir.values import Host, Value, View
from ..quirks import returns_new_tensors
from ..runtime.intrinsics import CONTROL_FLOW
from .builder import Builder
from .sizes import Sizes
from .table import aten, tensors_in
from .use_analysis import COPYING_STORAGE

_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")
_ASSERTIONS = (aten._assert_scalar, aten._assert_async, aten.sym_constrain_range, aten.sym_constrain_range_for_size)
# These stand for a user's Triton kernel and its constants, in a table of torch's that only this process has.
_TRITON_HANDLES = ("kernel_idx", "constant_args_idx")


def whole_view(name: str, tensor: torch.Tensor, layout: Layout) -> View:
    """A new value for a traced tensor, as that tensor sees it."""
    value = Value(name, tensor.dtype, tensor.device, layout)
    return View(value, layout, tensor.dtype, tensor.is_conj(), tensor.is_neg())


def is_plain(item: Any) -> bool:
    return is_strided(item) and not item.is_nested and not item.is_quantized


def call(
    b: Builder,
    sizes: Sizes,
    node: Node,
    function: Callable[..., Any],
    arguments: tuple[tuple[Any, ...], Mapping[str, Any]],
    result: Any,
    updates: Mapping[Value, Value] | None = None,
) -> Any:
    """Append a call whose traced result is `result`. Returns the views and hosts that stand for that."""
    operands = [subject(leaf) for leaf in flatten(arguments) if isinstance(leaf, View | Host)]
    parts = _parts(result, ())
    returns = [Returned(symbol, path) for symbol, path in sizes.bind(parts).items()]
    is_barrier = bool(returns) or getattr(function, "overloadpacket", None) in _ASSERTIONS
    storages = {storage_key(tensor) for tensor in tensors_in(values_of(node.all_input_nodes)) if is_strided(tensor)}
    items: dict[Path, View | Host] = {}
    for path, part in parts:
        name = ".".join(map(str, (node.name, *path)))
        item = items[path] = whole_view(name, part, sizes.layout(part)) if is_plain(part) else Host(name)
        borrowed: tuple[Value, ...] = ()
        if isinstance(part, torch.Tensor):
            if not is_plain(part) or storage_key(part) in storages or _may_keep_arguments(function):
                borrowed = b.borrows[subject(item)] = _memory_behind(b, function, operands)
            else:
                storages.add(storage_key(part))
                operands.append(subject(item))
        is_inset = is_plain(part) and (
            function in COPYING_STORAGE or not statically_known_true(part.storage_offset() == 0)
        )
        returns.append(Returned(item, path, borrowed, is_inset))
    args, kwargs = arguments
    if function in (triton_kernel_functional, triton_kernel_mutation):
        kwargs = {key: b.externals.add(arg) if key in _TRITON_HANDLES else arg for key, arg in kwargs.items()}
    ordered = is_barrier or _has_effect(function)
    b.call(function, args, kwargs, returns=tuple(returns), updates=updates or {}, ordered=ordered, barrier=is_barrier)
    return _rebuilt(result, (), items)


def _parts(result: Any, path: Path) -> list[tuple[Path, Any]]:
    if isinstance(result, list | tuple):
        return [part for key, branch in enumerate(result) for part in _parts(branch, (*path, key))]
    if isinstance(result, dict):
        return [part for key, branch in result.items() for part in _parts(branch, (*path, key))]
    return [] if result is None else [(path, result)]


def _rebuilt(result: Any, path: Path, items: Mapping[Path, View | Host]) -> Any:
    if isinstance(result, list | tuple):
        return [_rebuilt(branch, (*path, key), items) for key, branch in enumerate(result)]
    if isinstance(result, dict):
        return {key: _rebuilt(branch, (*path, key), items) for key, branch in result.items()}
    return items.get(path)


def _is_collective(function: Any) -> bool:
    return isinstance(function, Operator) and function.namespace in _COLLECTIVES


def _may_keep_arguments(function: Any) -> bool:
    return _is_collective(function) or not (function in OPERATOR_WRAPPERS or returns_new_tensors(function))


def _memory_behind(b: Builder, function: Any, operands: list[Value | Host]) -> tuple[Value, ...]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    # After the wait, a collective no longer reads its inputs.
    if not (_is_collective(function) and function.overloadpacket.__name__.startswith("wait_tensor")):
        values += [value for operand in operands for value in b.borrows.get(operand, ())]
    return tuple(dict.fromkeys(values))


def _has_effect(function: Any) -> bool:
    if isinstance(function, Operator):
        return not is_builtin(function) or is_seeded(function) or not function._schema.returns
    return isinstance(function, HigherOrderOperator) or function in CONTROL_FLOW.values()
