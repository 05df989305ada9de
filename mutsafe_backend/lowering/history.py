"""Which values are copies or edits of which.

Functionalization spells a write through a chain of views as a chain of copies, each scattered back
into the level above. This record lets the lowering see that such a chain is one small update.
"""

from dataclasses import replace

from ..ir.arithmetic import substitute
from ..ir.index import Index, Lookup, Var, stride_along
from ..ir.layout import Layout, axes, loops_of
from ..ir.values import Value, View


class History:
    def __init__(self) -> None:
        # Copies that exist only to have a traced layout. Where that cannot be seen, the original serves as well.
        self.stand_ins: set[Value] = set()
        # Python floats that change between calls, as rounded by Dynamo and as given.
        self.dynamic_floats: dict[View, View] = {}
        self._copies: dict[Value, View] = {}
        self._edits: dict[tuple[Value, Layout], Value] = {}
        self._ancestors: dict[Value, Value] = {}

    def note_copy(self, value: Value, source: View) -> None:
        if value.dtype == source.dtype and value.layout.sizes == source.sizes and value.layout.numel != 0:
            self._copies[value] = source

    def note_edit(self, value: Value, window: View) -> None:
        """Records that `value` differs from `window.value` only inside that view."""
        if value is not (original := window.value):
            self._edits[value, window.bytes_covered] = original
            self._ancestors[value] = self.ancestor(original)

    def ancestor(self, value: Value) -> Value:
        """The value at the start of the edits that led to this one."""
        return self._ancestors.get(value, value)

    def copied_from(self, view: View) -> View | None:
        """The same elements in the tensor that `view.value` is a copy of, if they form a view there."""
        source, own = self._copies.get(view.value), view.value.layout
        if not source or source.conjugated or source.negated or source.dtype.itemsize != view.dtype.itemsize:
            return None
        if view.layout == own:
            return replace(view, value=source.value, layout=source.layout)
        if not own.is_nested or view.layout.numel == 0:
            return None
        at, own_at = axes(view.sizes), axes(own.sizes)
        found = own.coordinates(view.layout.address(at))
        mapping: dict[Var | Lookup, Index] = {var: c for var, c in zip(own_at, found) if isinstance(var, Var)}
        address = substitute(source.layout.address(own_at), mapping)
        strides = {var: stride for var in loops_of(at) if (stride := stride_along(address, var)) is not None}
        if len(strides) < len(loops_of(at)):
            return None
        offset = substitute(address, dict.fromkeys(strides, 0))
        layout = Layout(view.sizes, tuple(strides[var] if isinstance(var, Var) else 1 for var in at), offset)
        return replace(view, value=source.value, layout=layout)

    def behind_stand_ins(self, view: View) -> View:
        while view.value in self.stand_ins and (original := self.copied_from(view)):
            view = original
        return view

    def already_written(self, region: View, source: View) -> Value | None:
        """The value that writing `source` to `region` gives, if `source` is that region of an edit of it."""
        at = axes(region.sizes)
        view: View | None = source if source.sizes == region.sizes else None
        while view:
            if replace(view, value=region.value, layout=region.layout) == region and (
                view.layout.address(at) == region.layout.address(at)
            ):
                earlier: Value | None = view.value
                while earlier and earlier is not region.value:
                    earlier = self._edits.get((earlier, region.bytes_covered))
                if earlier:
                    return view.value
            view = self.copied_from(view)
        return None
