"""Turning "a copy of this tensor, with some elements changed" into updates of values."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir.expr import TRUE, Combiner, Expr, Load
from ..ir.index import Index
from ..ir.layout import Layout, axes, loops_of
from ..ir.statements import Update
from ..ir.values import Value, View
from .builder import Builder
from .reasons import NO_COPY_KERNEL
from .table import aten


def destination_for(b: Builder, base: View, result: View) -> View:
    """The tensor to edit, so as to get `result` from `base`.

    Editing a part of a larger value pays only if the result is written back to it later, and the
    chain becomes one update. Otherwise the part is copied first, which is what eager does.
    """
    if b.is_written_back:
        base = b.history.behind_stand_ins(base)
    is_safe = base.layout.is_nested and not base.conjugated and not base.negated and base.value not in b.borrows
    if is_safe and (b.is_written_back or (base.is_whole and is_same_order(base.layout, result.layout))):
        return base
    return b.copy(base, b.temporary(base.dtype, result.layout, base.value.device))


def edited(b: Builder, destination: View) -> View:
    """The same view of a new value, which the caller goes on to define as an edit inside `destination`."""
    old = destination.value
    new = b.temporary(old.dtype, old.layout, old.device)
    b.history.note_edit(new, destination)
    return replace(destination, value=new)


def update(
    b: Builder,
    destination: View,
    at: Sequence[Index],
    address: Index,
    body: Expr,
    *,
    mask: Expr = TRUE,
    combiner: Combiner | None = None,
) -> View:
    """Write `body` at `address`, which lies in `destination`, for all coordinates `at`."""
    result = edited(b, destination)
    b.nodes.append(
        Update(
            result=result.value,
            destination=destination.value,
            loops=loops_of(at),
            address=address,
            body=body.to(destination.dtype.to_real()),
            mask=mask,
            combiner=combiner,
            origins=(b.origin,),
        )
    )
    return result


def assign(b: Builder, destination: View, region: Layout, source: View) -> View:
    """`destination` with `source` copied into `region`, which lies inside it."""
    target = replace(destination, layout=region)
    if value := destination.value if region.numel == 0 else b.history.already_written(target, source):
        b.history.note_edit(value, destination)
        return replace(destination, value=value)
    if not (pair := b.copyable(target, source)):
        result = edited(b, destination)
        arguments = replace(result, layout=region), source
        b.call(aten.copy_.default, arguments, updates={result.value: destination.value}, reason=NO_COPY_KERNEL)
        return result
    at = axes(pair[0].sizes)
    element = Load.of(pair[1], at)
    if target.is_whole:
        value = b.temporary(target.dtype, region, target.value.device)
        b.define(value, element)
        return replace(destination, value=value)
    return update(b, destination, at, pair[0].layout.address(at), element)


def as_traced(b: Builder, view: View, result: Value) -> View:
    """`view` in the layout of `result`, on a value of its own. Views of it can then follow the traced strides."""
    if view.bytes_covered == view.value.whole().bytes_covered and is_same_order(view.layout, result.layout):
        return replace(view, layout=result.layout)
    b.history.stand_ins.add(result)
    return b.copy(view, result)


def is_same_order(layout: Layout, other: Layout) -> bool:
    at = axes(layout.sizes)
    return layout.sizes == other.sizes and layout.address(at) == other.address(at)
