"""The program's boundary: what its inputs end up holding, and which memory its outputs are."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torch.fx import Node

from ..compat.fakes import values_of
from ..compat.tensor_state import storage_key
from ..ir.program import Output
from ..ir.values import Host, Value, View
from .builder import Builder
from .table import aten, is_view
from .writes import assign, is_same_order


class Boundary:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self.given: dict[Value, Hashable | None] = {}  # Each input with its traced storage; constants have none.
        self.obligations: dict[Value, Value] = {}
        self._finals: set[Value] = set()

    def current(self, node: Node, view: View) -> View:
        """`view`, or what has become of it if it is an input that was updated since."""
        if view.value in self.obligations and storage_key(values_of(node)) == self.given[view.value]:
            return replace(view, value=self.obligations[view.value])
        return view

    def update_input(self, original: View, source: View) -> None:
        """Lower `copy_` into an input."""
        b, target = self._b, original.value
        now = replace(original, value=self.obligations.get(target, target))
        final = b.history.already_written(now, source)
        is_own = source.is_whole and is_same_order(source.layout, now.layout) and source.dtype == now.dtype
        if not final and is_own and source.value.device == target.device and source.value not in self._finals:
            # A value that a kernel computes anyway can be computed straight into the input.
            is_plain = (source.conjugated, source.negated) == (now.conjugated, now.negated)
            final = source.value if is_plain and b.history.ancestor(source.value) in b.computed else None
        final = final or assign(b, now, now.layout, source).value
        if final is not target:
            self.obligations[target] = final
            self._finals.add(final)

    def outputs(self, nodes: list[Any], items: list[Any]) -> tuple[Any, ...]:
        """The program's outputs. They share memory, with each other and inputs, exactly where traced tensors do."""
        inputs = set(self.given.values())
        owned = inputs | {
            storage_key(values_of(node))
            for node, item in zip(nodes, items)
            if isinstance(item, View) and not is_view(node)
        }
        owners: dict[Value, Hashable] = {}
        copies: dict[tuple[Value, Hashable], Value] = {}
        made: dict[Node, Output] = {}
        for node, view in zip(nodes, items):
            if not isinstance(view, View) or node in made:
                continue
            value, storage = view.value, storage_key(values_of(node))
            if storage not in inputs and (self._outlives_call(value) or owners.setdefault(value, storage) != storage):
                if (value, storage) not in copies:
                    copy = self._b.temporary(value.dtype, value.layout, value.device)
                    copies[value, storage] = self._b.copy(value.whole(), copy).value
                view = replace(view, value=copies[value, storage])
            made[node] = Output(view, is_view(node) and node.target is not aten.detach.default and storage in owned)
        return tuple(made.get(node, item) if isinstance(node, Node) else item for node, item in zip(nodes, items))

    def spare(self, inputs: list[View | Host]) -> frozenset[Value]:
        """Those of these inputs whose memory could hold something else."""
        sharing = Counter(self.given.values())
        views = (item for item in inputs if isinstance(item, View) and item == item.value.whole())
        values = (view.value for view in views if view.layout.is_dense and view.value not in self.obligations)
        return frozenset(value for value in values if sharing[self.given[value]] == 1)

    def _outlives_call(self, value: Value) -> bool:
        """Whether the value's memory is, or may be, somebody else's."""
        borrowed = self._b.borrows.get(value, ())
        return (
            value in self.given
            or value in self._finals
            or any(other in self.obligations or other in self._finals for other in borrowed)
        )
