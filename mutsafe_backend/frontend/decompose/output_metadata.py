"""Makes the result of a decomposition indistinguishable from the result of its operator.

Decompositions promise values only. They return other strides, and they return an argument where the
operator returns a new tensor. Later nodes were traced on the operator's layout, and callers see it.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ...compat.fakes import equal_unless_empty, is_strided, on_storage
from ...compat.tensor_state import lazy_bits, storage_key

aten = torch.ops.aten


class Mismatch(Exception):
    """Raised when a decomposition's result differs from the operator's beyond repair."""


class MetadataMatcher:
    """Gives a decomposition's results the layouts and storages of those of `node`, adding nodes through `call`."""

    def __init__(self, node: Node, pieces: list[Node], call: Callable[..., Node]) -> None:
        self._call = call
        self._arguments = [each for each in node.all_input_nodes if is_strided(each.meta["val"])]
        self._argument_storages = {storage_key(each.meta["val"]) for each in self._arguments}
        constants = [each.meta["val"] for each in pieces if each.op == "get_attr"]
        # The storages that a new tensor must not be in.
        self._taken: set[Hashable] = self._argument_storages | {storage_key(c) for c in constants if is_strided(c)}

    def match(self, result: Any, wanted: Any) -> Any:
        """The nodes in `result`, or copies of them, with the metadata of `wanted`, the operator's traced value."""
        if wanted is None:
            return None
        if isinstance(wanted, list | tuple):
            if not isinstance(result, list | tuple) or len(result) != len(wanted):
                raise Mismatch(f"returns {_summary(result)} where the operator returns {len(wanted)} results")
            return [self.match(*pair) for pair in zip(result, wanted)]
        got = result.meta["val"] if isinstance(result, Node) else result
        if not _same_type(got, wanted):
            raise Mismatch(f"returns {_summary(got)} where the operator returns {_summary(wanted)}")
        if not is_strided(wanted):
            return result
        if storage_key(wanted) not in self._argument_storages:
            return self._new_tensor(result, wanted)
        if storage_key(got) != storage_key(wanted) or not _same_layout(got, wanted):
            raise Mismatch("does not return the view of its argument that the operator returns")
        return result

    def _new_tensor(self, result: Node, wanted: torch.Tensor) -> Node:
        got = result.meta["val"]
        same_extent = statically_known_true(got.untyped_storage().nbytes() == wanted.untyped_storage().nbytes())
        if storage_key(got) in self._taken or not (same_extent and _same_layout(got, wanted)):
            result = self._copy_in_layout(result, wanted)
            if not _same_layout(result.meta["val"], wanted):
                raise _other_layout(wanted)
        # The strides of dimensions of size one may still differ, and they can decide a later memory format.
        result.meta["val"] = on_storage(wanted, result.meta["val"])
        self._taken.add(storage_key(result.meta["val"]))
        return result

    def _copy_in_layout(self, result: Node, wanted: torch.Tensor) -> Node:
        if (order := _dense_order(wanted)) is not None:
            if order == sorted(order):
                return self._call(aten.clone.default, result, memory_format=torch.contiguous_format)
            outermost_first = self._call(aten.permute.default, result, order)
            copy = self._call(aten.clone.default, outermost_first, memory_format=torch.contiguous_format)
            return self._call(aten.permute.default, copy, [order.index(d) for d in range(len(order))])
        # Gaps or an offset are inherited from an argument, as by the scatter operators.
        for argument in self._arguments:
            if not (_same_type(argument.meta["val"], wanted) and _same_strides(argument.meta["val"], wanted)):
                continue
            if statically_known_true(wanted.storage_offset() == 0):
                sizes, strides = (self._numbers(query, argument) for query in (aten.sym_size.int, aten.sym_stride.int))
                empty = self._call(aten.new_empty_strided.default, result, sizes, strides)
                return self._call(aten.copy.default, empty, result)
            whole = self._call(aten.unsqueeze.default, argument, 0)
            return self._call(aten.select.int, self._call(aten.select_scatter.default, whole, result, 0, 0), 0, 0)
        raise _other_layout(wanted)

    def _numbers(self, query: Callable[..., Any], tensor: Node) -> list[Node | int]:
        """The size or stride of each dimension, as a node where it is symbolic."""
        numbers = [query(tensor.meta["val"], d) for d in range(tensor.meta["val"].dim())]
        return [n if isinstance(n, int) else self._call(query, tensor, d) for d, n in enumerate(numbers)]


def _other_layout(wanted: torch.Tensor) -> Mismatch:
    return Mismatch(f"cannot be given the operator's strides {wanted.stride()} and offset {wanted.storage_offset()}")


def _same_type(got: Any, wanted: Any) -> bool:
    if not (isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return got is not None and not isinstance(got, torch.Tensor | list | tuple) and not torch.is_tensor(wanted)
    alike = (got.dtype, got.device, got.layout, got.dim()) == (wanted.dtype, wanted.device, wanted.layout, wanted.dim())
    return alike and all(guard_or_false(a == b) for a, b in zip(got.shape, wanted.shape))


def _same_layout(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    return (
        lazy_bits(got) == lazy_bits(wanted)
        and statically_known_true(got.storage_offset() == wanted.storage_offset())
        and _same_strides(got, wanted)
    )


def _same_strides(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if statically_known_true(wanted.numel() == 0):
        return True
    return all(_same_stride(a, b, size) for a, b, size in zip(got.stride(), wanted.stride(), wanted.shape))


def _same_stride(a: Any, b: Any, size: Any) -> bool:
    return statically_known_true(a == b) or statically_known_true(size <= 1) or equal_unless_empty(a, b)


def _dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, if the tensor starts its storage and leaves no gaps."""
    if not statically_known_true(tensor.storage_offset() == 0):
        return None
    remaining = list(range(tensor.dim()))
    if statically_known_true(tensor.numel() == 0):
        return remaining
    order: list[int] = []
    step: Any = 1
    while remaining:
        inner = next((d for d in reversed(remaining) if _same_stride(tensor.stride(d), step, tensor.size(d))), None)
        if inner is None:
            return None
        remaining.remove(inner)
        order.insert(0, inner)
        step *= tensor.size(inner)
    return order


def _summary(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    if isinstance(value, list | tuple):
        return f"{len(value)} results"
    return "one result" if isinstance(value, Node) else repr(value)
