"""Views, and the scatters that functionalization makes of writes through them.

One rule serves every view operator: the result is the same value in the layout that was traced.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ..compat.fakes import is_strided, values_of
from ..compat.operators import bind_arguments
from ..compat.tensor_state import storage_key
from ..ir.arithmetic import exact_quotient, nonnegative
from ..ir.layout import Layout
from ..ir.values import View
from .builder import Builder
from .ops.scatters import diagonal_region, normalized_index, select_region, sliced
from .sizes import Sizes
from .table import aten, is_view, require
from .use_analysis import VIEW_SCATTERS
from .writes import assign, destination_for, is_same_order


def view_of(sizes: Sizes, source: View, traced_source: torch.Tensor, result: Any) -> Any:
    """The views that lie in `source.value` as the traced `result` lies beside `traced_source`."""
    if isinstance(result, list | tuple):
        return [view_of(sizes, source, traced_source, each) for each in result]
    require(is_strided(result) and not result.is_nested and storage_key(result) == storage_key(traced_source))
    start = source.layout.offset * source.dtype.itemsize + sizes.distance(traced_source, result)
    offset = exact_quotient(start, result.itemsize)
    require(offset is not None)
    assert offset is not None
    return View(
        source.value, replace(sizes.layout(result), offset=offset), result.dtype, result.is_conj(), result.is_neg()
    )


def scatter_to_view(b: Builder, sizes: Sizes, node: Node, base: View, source: View, parameters: list[Any]) -> View:
    traced_base = values_of(node.args[0])
    require(source.dtype == base.dtype and source.value.device == base.value.device)
    destination = destination_for(b, base, b.out)
    has_traced_strides = is_same_order(replace(destination.layout, offset=0), sizes.layout(traced_base))
    if node.target is aten.as_strided_scatter.default:
        require(has_traced_strides)
        region = _strided_region(sizes, destination, traced_base, *parameters)
    elif has_traced_strides and (twin := _view_with_same_parameters(node)):
        region = view_of(sizes, destination, traced_base, values_of(twin)).layout
    elif node.target is aten.slice_scatter.default:
        # Where the slice's end is clamped may be unknown, but its length is that of the source.
        dim, start, _, step = parameters
        region = sliced(destination.layout, dim, normalized_index(start or 0, base.sizes[dim]), source.sizes[dim], step)
    else:
        region = _REGIONS[node.target](destination.layout, *parameters)
    require(region.sizes == source.sizes)
    return assign(b, destination, region, source)


def _view_with_same_parameters(scatter: Node) -> Node | None:
    """The view that was written through. Tracing it has settled, with guards, where symbolic bounds fall."""
    base, view = scatter.args[0], VIEW_SCATTERS[scatter.target]
    assert isinstance(base, Node)
    wanted = bind_arguments(scatter.target, scatter.args, scatter.kwargs)[0][2:]  # type: ignore[arg-type]
    twins = _views(view, base)
    return next((twin for twin in twins if bind_arguments(view, twin.args, twin.kwargs)[0][1:] == wanted), None)


def _views(target: Any, base: Node) -> list[Node]:
    """The nodes that apply this view operator to `base`, or to the same view taken another time."""
    bases = [base]
    if is_view(base) and isinstance(parent := base.args[0], Node):
        bases = [
            each for each in _views(base.target, parent) if (each.args[1:], each.kwargs) == (base.args[1:], base.kwargs)
        ]
    return [user for each in bases for user in each.users if user.target is target and user.args[0] is each]


def _strided_region(
    sizes: Sizes, base: View, traced_base: torch.Tensor, shape: Any, strides: Any, offset: Any
) -> Layout:
    start = 0 if offset is None else offset - sizes.index(traced_base.storage_offset())
    region = Layout(tuple(shape), tuple(strides), base.layout.offset + start)
    is_gapless = replace(base.layout, offset=0).is_dense
    is_inside = is_gapless and nonnegative(start) and nonnegative(base.layout.end - region.end)
    require(region.is_nested and (is_inside or region.footprint == base.layout.footprint))
    return region


_REGIONS: dict[Any, Any] = {
    aten.select_scatter.default: select_region,
    aten.diagonal_scatter.default: diagonal_region,
}
