"""Functional wrappers around calls that write, turned back into calls that write.

Which result observes which argument's write is taken from the wrapper's own description, never from
the identity of nodes. So two arguments that happen to be one value still get a value each.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ..compat import higher_order
from ..compat.fakes import values_of
from ..compat.operators import Operator
from ..compat.schemas import written_parameters
from ..ir.layout import Layout
from ..ir.values import Host, Value, View
from .builder import Builder
from .calls import call, whole_view
from .ops.scatters import slice_region
from .sizes import Sizes
from .table import aten, require
from .transfers import crosses_devices
from .writes import as_traced, destination_for, edited, is_same_order

_INDEXED_WRITES = (
    *("index_put", "index_copy", "index_add", "index_fill", "index_reduce"),
    *("masked_scatter", "put", "scatter", "scatter_add", "scatter_reduce"),
)
_IN_PLACE_FORMS = {getattr(aten, name): getattr(aten, f"{name}_") for name in _INDEXED_WRITES}


class _Targets:
    """The values that one call writes."""

    def __init__(self, b: Builder, sizes: Sizes, node: Node) -> None:
        self._b, self._sizes, self._node = b, sizes, node
        self.updates: dict[Value, Value] = {}
        self._pending: list[tuple[View, View]] = []

    def open(self, base: Any, traced_result: torch.Tensor) -> View:
        """The memory in which the call is to change `base`."""
        require(isinstance(base, View))
        result = whole_view(
            f"{self._node.name}.target{len(self.updates)}", traced_result, self._sizes.layout(traced_result)
        )
        require(not (result.conjugated or result.negated))
        destination = destination_for(self._b, base, result)
        target = edited(self._b, destination)
        self.updates[target.value] = destination.value
        self._pending.append((target, result))
        return target

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> tuple[Any, list[View]]:
        """Append the call. Returns its own results, and what each base that was opened has become."""
        returned = call(self._b, self._sizes, self._node, function, (args, kwargs), result, self.updates)
        return returned, [as_traced(self._b, target, result.value) for target, result in self._pending]


def lower_in_place(b: Builder, sizes: Sizes, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    targets, result = _Targets(b, sizes, node), values_of(node)
    if node.target is higher_order.triton_kernel_functional:
        names = kwargs.pop("tensors_to_clone")
        kwargs.pop("tensor_bases", None)  # Newer torch names them for the sake of copies that are not made here.
        kwargs["kwargs"] = {
            **kwargs["kwargs"],
            **{name: targets.open(kwargs["kwargs"][name], result[name]) for name in names},
        }
        return dict(zip(names, targets.run(higher_order.triton_kernel_mutation, (), kwargs, None)[1]))
    if node.target is higher_order.auto_functionalized:
        return _first_form(targets, args[0], kwargs, result)
    if node.target is higher_order.auto_functionalized_v2:
        return _second_form(targets, sizes, node, args[0], kwargs)
    if node.target is aten.copy.default and crosses_devices(node):
        return targets.run(aten.copy_.default, (targets.open(args[0], result), *args[1:]), kwargs, None)[1][0]
    require(isinstance(node.target, Operator) and node.target.overloadpacket in _IN_PLACE_FORMS)
    assert isinstance(node.target, Operator)
    require(isinstance(args[0], View) and args[0].sizes == sizes.layout(result).sizes)
    function = getattr(_IN_PLACE_FORMS[node.target.overloadpacket], node.target.__name__.partition(".")[2], None)
    require(function)
    return targets.run(function, (targets.open(args[0], result), *args[1:]), kwargs, None)[1][0]


def _run_operator(targets: _Targets, op: Operator, kwargs: dict[str, Any], own: Any) -> tuple[list[Any], list[View]]:
    # The wrapper flattens the operator's results, and lists a None for an operator that has none.
    is_tuple = len(op._schema.returns) > 1
    returned, bases = targets.run(op, (), kwargs, own if is_tuple else own[0])
    return returned if is_tuple else [returned], bases


def _first_form(targets: _Targets, op: Operator, kwargs: dict[str, Any], result: Any) -> list[Any]:
    names = written_parameters(op)
    count = len(result) - len(names)
    for name, written in zip(names, result[count:]):
        kwargs[name] = _mapped(targets.open, kwargs[name], written)
    own, bases = _run_operator(targets, op, kwargs, result[:count])
    remaining = iter(bases)
    return [*own, *(_mapped(lambda _: next(remaining), kwargs[name]) for name in names)]


def _second_form(targets: _Targets, sizes: Sizes, node: Node, op: Any, kwargs: dict[str, Any]) -> list[Any]:
    require(isinstance(op, Operator) and not higher_order.allocates_its_targets(op))
    bases, traced_bases, result = kwargs["_all_bases"], values_of(node.kwargs["_all_bases"]), values_of(node)
    count = len(result) - len(bases)
    opened = [targets.open(base, written) for base, written in zip(bases, result[count:])]

    def argument(description: Any) -> View:
        base, traced_base = opened[description.base_index], traced_bases[description.base_index]
        if hasattr(description, "dim"):
            require(not isinstance(description.start, Host) and not isinstance(description.end, Host))
            return replace(
                base, layout=slice_region(base.layout, description.dim, description.start, description.end, 1)
            )
        if hasattr(description, "stride"):
            numbers = (*description.size, *description.stride, description.storage_offset)
            require(not any(isinstance(number, Host) for number in numbers))
            require(is_same_order(replace(base.layout, offset=0), sizes.layout(traced_base)))
            offset = base.layout.offset + description.storage_offset - sizes.index(traced_base.storage_offset())
            return replace(base, layout=Layout(tuple(description.size), tuple(description.stride), offset))
        return base

    for name, descriptions in higher_order.take_written_views(op, kwargs).items():
        kwargs[name] = _mapped(argument, descriptions)
    own, written = _run_operator(targets, op, kwargs, result[:count])
    return [*own, *written]


def _mapped(function: Callable[..., View], argument: Any, *others: Any) -> Any:
    """Apply `function` to each tensor of an argument that may be optional, a list, or both."""
    if isinstance(argument, list):
        return [_mapped(function, *items) for items in zip(argument, *others)]
    return None if argument is None else function(argument, *others)
