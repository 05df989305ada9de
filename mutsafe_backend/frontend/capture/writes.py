"""Makes every write functional in a way that keeps eager's meaning.

Functionalization replaces a written tensor by a new value, and undoes the views that led to it. That is
right if each view has an inverse and each new value has the layout of the old. This module sees to both.
It works below autograd, which therefore records the program exactly as it does in eager.
"""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from ...compat import functionalization as functional
from ...compat.functionalization import FunctionalTensor, holding, value_of
from ...compat.operators import Operator
from ...compat.schemas import by_name, is_foreach, returns_argument, written_parameters
from ...compat.tensor_state import bump_versions, lazy_bits, storage_key
from ...footprint import Footprint, collisions
from ..refusals import Unrepresentable
from .custom_operators import call_on_copies, has_own_rule, kernel_bumps_versions, runs_on_copies
from .fixups import call_with_meta_fixups
from .layouts import same_form, with_bits_of
from .mutation_analysis import MutationAnalysis, Storage, writes_reach_base

aten = torch.ops.aten

# These give every element the same value, so eager lets them write through a broadcast.
_FILLS = (aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
# Their first operand may be their `out`.
_ADDED_PRODUCTS = (aten.addmm.out, aten.addmv.out, aten.addbmm.out, aten.baddbmm.out, aten.addr.out)


def write(analysis: MutationAnalysis, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Trace an operator that writes some of its arguments."""
    arguments = by_name(operator, args, kwargs)
    targets = tensors_in([arguments[name] for name in written_parameters(operator)])
    operands = tensors_in(list(arguments.values()))
    if not targets:
        return operator(*args, **kwargs)
    if not has_own_rule(operator):
        if not runs_on_copies(operator):
            raise Unrepresentable(f"{operator} writes an argument and returns something other than new tensors")
        if not returns_argument(operator):
            _record(analysis, operator, targets, operands)
            return _call_custom(analysis, operator, arguments, targets, operands)
    if is_foreach(operator) and len(args[0]) > 1 and _entries_share_storage(args, targets):
        # Eager goes through the lists in order, so a later entry sees the writes to an earlier one.
        for n in range(len(args[0])):
            write(analysis, operator, [each[n : n + 1] if isinstance(each, list) else each for each in args], kwargs)
        return None
    _check_operands(analysis, operator, targets, operands)
    # A composite operator hands such tensors on for the results that it does not need.
    targets = [each for each in targets if analysis.is_known(each) or not statically_known_true(each.numel() == 0)]
    _record(analysis, operator, targets, operands)
    return _call_builtin(analysis, operator, args, kwargs, targets)


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else (value,)))
    return [each for each in flat if isinstance(each, FunctionalTensor) and storage_key(each) is not None]


def _record(
    analysis: MutationAnalysis, operator: Operator, targets: Sequence[Tensor], operands: Sequence[Tensor]
) -> None:
    tracked = torch.is_grad_enabled() and _changes_history(operator) and any(each.requires_grad for each in operands)
    for target in targets:
        analysis.note_write(target, tracked=tracked)
    if kernel_bumps_versions(operator):
        bump_versions(targets)


def _call_builtin(
    analysis: MutationAnalysis,
    operator: Operator,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    targets: Sequence[Tensor],
) -> Any:
    """Trace an ATen write. A view is written through a temporary, whose layout is checked before it is copied."""
    regions = [_without_broadcast(target) if operator in _FILLS else target for target in targets]
    before = [value_of(region) for region in regions]
    temporaries = [each if _is_base(analysis, each) else holding(old) for each, old in zip(regions, before)]
    args, kwargs = _substitute((tuple(args), dict(kwargs)), targets, temporaries)
    result = call_with_meta_fixups(operator, args, kwargs)
    for region, old, temporary in zip(regions, before, temporaries):
        if temporary is not region or not same_form(old, value_of(region)):
            _store(analysis.storage_of(region), region, old, value_of(temporary))
    return _substitute(result, temporaries, targets)


def _call_custom(
    analysis: MutationAnalysis,
    operator: Operator,
    arguments: Mapping[str, Any],
    targets: Sequence[Tensor],
    operands: Sequence[Tensor],
) -> Any:
    """Trace a custom operator's write. Arguments on one storage become views of one copy, so they still alias."""
    written = {storage_key(target) for target in targets}
    uses = Counter(storage_key(operand) for operand in operands)
    placed = [
        name
        for name, value in arguments.items()
        if name in written_parameters(operator) or any(storage_key(t) in written for t in tensors_in([value]))
    ]
    bases: dict[int, Tensor] = {}
    base_ids = {}
    for tensor in tensors_in([arguments[name] for name in placed]):
        base = tensor
        if storage_key(tensor) in written:
            if _same_encoding(tensor, root := analysis.storage_of(tensor).root):
                base = root
            elif uses[storage_key(tensor)] > 1:
                raise Unrepresentable(f"{operator} gets views of one written tensor in different dtypes")
        bases[id(base)], base_ids[id(tensor)] = base, id(base)
    indices = {key: index for index, key in enumerate(bases)}
    results, updated = call_on_copies(
        operator, arguments, placed, list(bases.values()), lambda tensor: indices[base_ids[id(tensor)]]
    )
    for base, new in zip(bases.values(), updated):
        if storage_key(base) in written:
            _store(analysis.storage_of(base), base, value_of(base), value_of(new))
    return results


def _store(storage: Storage, target: Tensor, old: Tensor, new: Tensor) -> None:
    """Give `target`, which held `old`, the contents of `new`."""
    if old.shape != new.shape:
        raise Unrepresentable("an `out` argument is resized")
    root = storage.root
    if target is not root:
        old_root = value_of(root)
        if writes_reach_base(target):
            functional.assign(target, _laid_out_like(old, new))
            new = value_of(root)
            if same_form(old_root, new):
                return
        else:
            new = _scatter(root, target, holding(new))
        old = old_root
    functional.assign(root, _laid_out_like(old, new))


def _laid_out_like(old: Tensor, new: Tensor) -> Tensor:
    return new if same_form(old, new) else value_of(with_bits_of(holding(old), holding(new)))


def _scatter(root: Tensor, view: Tensor, contents: Tensor) -> Tensor:
    """The value of `root` after a write to one of its views, found from the view's addresses alone."""
    if Footprint.of(view).may_overlap_itself():
        raise Unrepresentable("it writes through a view whose elements overlap each other")
    if view.element_size() != root.element_size() or lazy_bits(view) != lazy_bits(root):
        raise Unrepresentable("it writes through a view that changes both the strides and the encoding of a tensor")
    if view.dtype != root.dtype:
        contents = aten.view.dtype(contents, root.dtype)
    place = (view.shape, view.stride(), view.storage_offset() - root.storage_offset())
    footprint = Footprint.of(root)
    if footprint.is_dense() and footprint.start == 0:
        return value_of(aten.as_strided_scatter(root, contents, *place))
    # The fake kernel refuses a destination with gaps or an offset, so the root is laid out in a flat buffer.
    flat = aten.zeros([footprint.length // root.element_size()], dtype=root.dtype, device=root.device)
    flat = aten.as_strided_scatter(flat, root, root.shape, root.stride(), 0)
    return value_of(aten.as_strided(aten.as_strided_scatter(flat, contents, *place), root.shape, root.stride(), 0))


def _check_operands(
    analysis: MutationAnalysis, operator: Operator, targets: Sequence[Tensor], operands: Sequence[Tensor]
) -> None:
    """Refuse a write that overlaps another operand. Eager raises then, or its result depends on its loop's order."""
    uses = Counter(storage_key(operand) for operand in operands)
    for key in {key for target in targets if uses[key := storage_key(target)] > 1}:
        places = [place for place, operand in enumerate(operands) if storage_key(operand) == key]
        sharing = [operands[place] for place in places]
        footprints = [Footprint.of(operand).in_this_call() for operand in sharing]
        analysis.has_read_hints = True
        written = {n for n, operand in enumerate(sharing) if any(operand is target for target in targets)}
        for first, second in collisions(footprints, written):
            accumulates = operator in _ADDED_PRODUCTS and {places[first], places[second]} == {0, len(operands) - 1}
            if not ((accumulates or _is_elementwise(operator)) and footprints[first] == footprints[second]):
                raise Unrepresentable(f"{operator} writes memory that overlaps another of its operands")


def _entries_share_storage(args: Sequence[Any], targets: Sequence[Tensor]) -> bool:
    entry_of = {storage_key(target): n for n, target in enumerate(targets)}
    lists = (each if isinstance(each, list) else [each] * len(args[0]) for each in args)
    return any(entry_of.get(storage_key(each), n) != n for entries in lists for n, each in enumerate(entries))


def _without_broadcast(tensor: Tensor) -> Tensor:
    for dim, stride in enumerate(tensor.stride()):
        if isinstance(stride, int) and stride == 0:
            tensor = aten.slice.Tensor(tensor, dim, 0, 1)
    return tensor


def _substitute(values: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    replacements = {id(before): after for before, after in zip(old, new) if before is not after}
    return map_aggregate(values, lambda value: replacements.get(id(value), value)) if replacements else values


def _is_base(analysis: MutationAnalysis, tensor: Tensor) -> bool:
    return analysis.storage_of(tensor).root is tensor and functional.is_base(tensor)


def _same_encoding(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and lazy_bits(first) == lazy_bits(second)


def _is_elementwise(operator: Operator) -> bool:
    return torch.Tag.pointwise in operator.tags or operator is aten.copy_.default or is_foreach(operator)


@functools.cache
def _changes_history(operator: Operator) -> bool:
    """Whether autograd records the operator's write. It ignores side writes, like batch norm's to its statistics."""
    return returns_argument(operator) or is_foreach(operator)
