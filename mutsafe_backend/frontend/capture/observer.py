"""The observer: a dispatch mode between autograd and functionalization, active while AOTAutograd traces."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_aggregate

from ...compat import functionalization as functional
from ...compat.functionalization import FunctionalTensor, Interposer
from ...compat.higher_order import triton_kernel_mutation
from ...compat.operators import Operator
from ...compat.schemas import by_name, has_kernel, is_view, written_parameters
from ...compat.tensor_state import bump_versions, storage_key
from ...footprint import Footprint
from ...quirks import Remedy, find
from ..passes.rng_ordering import anchor_if_random
from ..refusals import Unrepresentable
from ..source import traced_line
from .custom_operators import has_own_rule
from .fixups import call_with_meta_fixups, check_traceable, with_eager_strides
from .layouts import with_layout_of
from .mutation_analysis import Input, MutationAnalysis, writes_reach_base
from .subgraphs import check_body, with_dense_carries
from .writes import tensors_in, write

aten = torch.ops.aten

_RESTRIDES = (aten.as_strided.default, aten.as_strided_.default, aten.as_strided_copy.default)
_SCATTERS = (
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
)
_RESIZES = (aten.resize_, aten.resize_as_, torch.ops.inductor.resize_storage_bytes_)
_STORAGE_SWAPS = (aten.set_, aten.set_data, getattr(aten, "shallow_copy_data_", None))  # Older torch lacks the last.


class Observer(Interposer):
    """Feeds the mutation analysis, repairs the operators that it can, and raises Unrepresentable at the others."""

    def __init__(self, analysis: MutationAnalysis) -> None:
        super().__init__()
        self._analysis = analysis

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if functional.in_backward() and not self._analysis.in_forward:  # A forward pass may take gradients too.
            functional.mark_as_backward()
        if not isinstance(operator, Operator):
            return self._call_higher_order(operator, args, kwargs)
        if _hides_aliasing(operator):
            with self.installed():
                return operator.decompose(*args, **kwargs)
        check_traceable(operator, args, kwargs)
        result = self._call(operator, args, kwargs)
        anchor_if_random(operator, args, kwargs, result)
        return with_eager_strides(operator, args, kwargs, result) if self._analysis.in_forward else result

    def _call(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if _keeps_the_size(operator, args, kwargs):
            return args[0]
        if written_parameters(operator):
            if torch.Tag.inplace_view not in operator.tags and operator.overloadpacket not in _RESIZES + _STORAGE_SWAPS:
                return write(self._analysis, operator, args, kwargs)
            self._before_relayout(operator, args[0])
        source = args[0] if args else None
        if not isinstance(source, FunctionalTensor) or storage_key(source) is None:
            return call_with_meta_fixups(operator, args, kwargs)
        if quirk := find(Remedy.SAFE_VIEW, operator):  # Autograd has already taken the unsafe schema at its word.
            operator = quirk.fix(operator)
            self._analysis.storage_of(source).unversioned |= operator is not aten.view.default
        if is_view(operator):
            if not has_own_rule(operator):
                raise Unrepresentable(f"the custom operator {operator} returns a view of an argument")
            self._analysis.storage_of(source)
        if operator in _RESTRIDES:
            self._analysis.note_restride(*by_name(operator, args, kwargs).values())
        if operator in _SCATTERS and Footprint.of(source).may_overlap_itself():
            if not Footprint.of(source).is_broadcast():
                raise Unrepresentable(f"{operator} writes to a copy whose elements overlap each other")
            return call_with_meta_fixups(operator, args, kwargs)  # Eager starts from a dense copy then.
        if operator in _SCATTERS:
            with functional.keeping_offsets():
                result = with_layout_of(source, operator(*args, **kwargs))
            self._analysis.note_scatter(source, result)
            return result
        result = call_with_meta_fixups(operator, args, kwargs)
        if operator is aten.clone.default and not (self._analysis.in_forward or functional.in_backward()):
            # AOTAutograd's own copy of an input that is written under autograd. It stands for the input.
            result = with_layout_of(source, result)
        return result

    def _before_relayout(self, operator: Operator, tensor: Any) -> None:
        """Record or refuse an operator, such as `t_` or `set_`, that changes which memory a tensor covers."""
        if not isinstance(tensor, FunctionalTensor):
            return
        if operator.overloadpacket in _RESIZES + _STORAGE_SWAPS:
            if operator.overloadpacket in _STORAGE_SWAPS or self._analysis.is_known(tensor):
                raise Unrepresentable(f"{operator} changes the storage of a tensor")
            return
        storage = self._analysis.storage_of(tensor)
        storage.relaid_at = traced_line()
        if storage.root is tensor:
            if isinstance(storage, Input):
                raise Unrepresentable(f"{operator} changes the shape or strides of an input")
            storage.root = aten.alias(tensor)

    def _call_higher_order(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Trace a higher-order operator. It has no schema, so its writes are found by counting them afterwards."""
        leaves: list[Any] = []
        map_aggregate((tuple(args), dict(kwargs)), leaves.append)
        for body in leaves:
            if isinstance(body, GraphModule):
                check_body(body)
        if (quirk := find(Remedy.REWRITE_BODY, operator.name())) and isinstance(args[0], GraphModule):
            args = (quirk.fix(args[0]), *args[1:])
        operands = tensors_in(leaves)
        before = [functional.count_writes(operand) for operand in operands]
        result = operator(*with_dense_carries(operator.name(), args), **kwargs)
        written = [operand for operand, count in zip(operands, before) if functional.count_writes(operand) != count]
        is_kernel = operator is triton_kernel_mutation
        if len({storage_key(target) for target in written}) < len(written):
            raise Unrepresentable(f"{operator} writes memory that several of its operands share")
        for target in written:
            root = self._analysis.note_write(target, tracked=False).root
            if not (writes_reach_base(target) if is_kernel else target is root):
                raise Unrepresentable(f"{operator} writes through a view")
        if not is_kernel:
            bump_versions(written)
        return result


@functools.cache
def _hides_aliasing(operator: Operator) -> bool:
    """Whether the operator is a composite that may view or write. In inference mode, nothing else expands it."""
    may_alias = (
        is_view(operator) or written_parameters(operator) or torch.Tag.maybe_aliasing_or_mutating in operator.tags
    )
    return bool(may_alias) and has_kernel(operator, "CompositeImplicitAutograd")


def _keeps_the_size(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call is a resize that changes nothing, as composite operators apply to their `out`."""
    if operator not in (aten.resize_.default, aten.resize_as_.default) or kwargs.get("memory_format") is not None:
        return False
    sizes = args[1].shape if operator is aten.resize_as_.default else args[1]
    return statically_known_true(sym_eq(tuple(args[0].shape), tuple(sizes)))
