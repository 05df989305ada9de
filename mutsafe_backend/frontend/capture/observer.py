"""Stands between autograd and functionalization while AOTAutograd traces, and sorts the operators that pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_aggregate

from ...compat import functionalization as functional
from ...compat.functionalization import FunctionalTensor, Interposer
from ...compat.operators import Operator
from ...compat.tensor_state import bump_versions, storage_key
from ...footprint import Footprint
from ..passes.rng_ordering import anchor_if_random
from ..quirks.eager_strides import with_eager_strides
from ..quirks.meta_fixups import call_with_meta_fixups
from ..refusals import Unrepresentable
from ..source import traced_line
from .layouts import with_layout_of
from .mutation_analysis import Input, MutationAnalysis
from .subgraphs import check_body, with_distinct_results
from .writes import tensors_in, write

aten = torch.ops.aten

# Their results alias their input although their schemas deny it. Autograd has already taken them at their word.
_SAFE_FORMS = {
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten._unsafe_view.default: aten.view.default,
}
_RESTRIDES = (aten.as_strided.default, aten.as_strided_.default, aten.as_strided_copy.default)
_SCATTERS = (
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
)
_QUANTIZING = ("quantize_per_", "_make_per_", "_empty_affine_quantized", "_empty_per_channel_affine_quantized")
_STORAGE_CHANGES = ("set_", "set_data", "shallow_copy_data_", "resize_", "resize_as_", "resize_storage_bytes_")


class Observer(Interposer):
    """Fills in the analysis, repairs what it can, and raises Unrepresentable at what it cannot."""

    def __init__(self, analysis: MutationAnalysis) -> None:
        super().__init__()
        self._analysis = analysis

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not isinstance(operator, Operator):
            return self._call_higher_order(operator, args, kwargs)
        result = self._call(operator, args, kwargs)
        anchor_if_random(operator, args, kwargs, result)
        return with_eager_strides(operator, args, kwargs, result) if self._analysis.in_forward else result

    def _call(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if operator.namespace == "aten" and _name(operator).startswith(_QUANTIZING):
            raise Unrepresentable(f"{operator} makes a quantized tensor, which torch traces as a float tensor")
        if _keeps_the_size(operator, args, kwargs):
            return args[0]
        if functional.written_parameters(operator):
            if torch.Tag.inplace_view not in operator.tags and _name(operator) not in _STORAGE_CHANGES:
                return write(self._analysis, operator, args, kwargs)
            self._before_relayout(operator, args[0])
        source = args[0] if args else None
        if not isinstance(source, FunctionalTensor) or storage_key(source) is None:
            return call_with_meta_fixups(operator, args, kwargs)
        if operator in _SAFE_FORMS:
            operator = _SAFE_FORMS[operator]
            self._analysis.storage_of(source).unversioned |= operator is not aten.view.default
        if functional.is_view(operator):
            if not functional.has_own_rule(operator):
                raise Unrepresentable(f"the custom operator {operator} returns a view of an argument")
            self._analysis.storage_of(source)
        if operator in _RESTRIDES:
            self._analysis.note_restride(*functional.by_name(operator, args, kwargs).values())
        if operator in _SCATTERS and Footprint.of(source).may_overlap_itself():
            if not Footprint.of(source).is_broadcast():
                raise Unrepresentable(f"{operator} writes to a copy whose elements overlap each other")
            # Eager starts from a dense copy then, but the fake kernels of torch 2.11 keep the overlap.
            return operator(aten.clone.default(source), *args[1:], **kwargs)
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
        """The operator changes which memory a tensor covers, and not what the memory holds."""
        if not isinstance(tensor, FunctionalTensor):
            return
        if _name(operator) in _STORAGE_CHANGES:
            if not _name(operator).startswith("resize") or self._analysis.is_known(tensor):
                raise Unrepresentable(f"{operator} changes the storage of a tensor")
            return
        storage = self._analysis.storage_of(tensor)
        storage.relaid_at = traced_line()
        if storage.root is tensor:
            if isinstance(storage, Input):
                raise Unrepresentable(f"{operator} changes the shape or strides of an input")
            storage.root = aten.alias(tensor)

    def _call_higher_order(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """These have no schema to go by, so their writes are found afterwards."""
        leaves: list[Any] = []
        map_aggregate((tuple(args), dict(kwargs)), leaves.append)
        for body in leaves:
            if isinstance(body, GraphModule):
                check_body(body)
        if operator.name() == "scan" and isinstance(args[0], GraphModule):
            args = (with_distinct_results(args[0]), *args[1:])
        operands = tensors_in(leaves)
        before = [functional.count_writes(operand) for operand in operands]
        result = operator(*args, **kwargs)
        written = [operand for operand, count in zip(operands, before) if functional.count_writes(operand) != count]
        is_kernel = operator is functional.triton_kernel_wrapper_mutation
        if len({storage_key(target) for target in written}) < len(written):
            raise Unrepresentable(f"{operator} writes memory that several of its operands share")
        for target in written:
            root = self._analysis.note_write(target, tracked=False).root
            if not (functional.writes_reach_base(target) if is_kernel else target is root):
                raise Unrepresentable(f"{operator} writes through a view")
        if not is_kernel:
            bump_versions(written)
        return result


def _keeps_the_size(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Composite operators resize their `out` whether or not it has the right size."""
    if operator not in (aten.resize_.default, aten.resize_as_.default) or kwargs.get("memory_format") is not None:
        return False
    sizes = args[1].shape if operator is aten.resize_as_.default else args[1]
    return statically_known_true(sym_eq(tuple(args[0].shape), tuple(sizes)))


def _name(operator: Operator) -> str:
    return operator.overloadpacket.__name__
