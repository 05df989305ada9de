"""Walking and rewriting expressions. Nothing here recurses, since fused expressions can be deep."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from . import arithmetic
from .expr import (
    TRUE,
    Attend,
    Dot,
    Expr,
    Load,
    Moment,
    Negative,
    Op,
    Position,
    Reduce,
    Scan,
    Switch,
    apply,
    as_index,
    below,
    position,
    switch,
    where,
)
from .index import Component, Index, Lookup, Var, leaves_of, variables
from .layout import sorted_loops

Substitution = Mapping[Var, Index]


def postorder(roots: Iterable[Expr], known: Container[Any] = ()) -> Iterator[Expr]:
    """Every node once, after its children. Nodes in `known` are neither entered nor yielded."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(node.children))


def loads_in(roots: Iterable[Expr]) -> list[Load]:
    return [node for node in postorder(roots) if isinstance(node, Load)]


def lookups_in(index: Index) -> list[Lookup]:
    return [leaf for leaf in leaves_of(index) if isinstance(leaf, Lookup)]


class Rewriter:
    """Rebuilds expressions from the leaves up, simplifying as it goes.

    `loops` replaces loop variables, `replace` replaces whole nodes, and `on_load` gets each rebuilt
    load and returns what stands in for it. `unwrap` drops the `Within` of indices.
    """

    def __init__(
        self,
        loops: Substitution | None = None,
        *,
        replace: Mapping[Expr, Expr] | None = None,
        on_load: Callable[[Load], Expr] | None = None,
        unwrap: bool = False,
    ) -> None:
        self._leaves: dict[Var | Lookup, Index] = {var: new for var, new in (loops or {}).items() if new is not var}
        self._done = dict(replace or {})
        self._on_load = on_load
        self._unwrap = unwrap
        self._only_replaces = bool(replace) and not (self._leaves or on_load or unwrap)
        if self._leaves and not (replace or on_load or unwrap) and all(type(v) is Component for v in self._leaves):
            self._done = _Unrolling(frozenset(self._leaves))

    def expr(self, root: Expr) -> Expr:
        for node in postorder([root], self._done):
            self._done[node] = self._rebuild(node)
        return self._done[root]

    def index(self, index: Index) -> Index:
        for lookup in lookups_in(index):
            if (source := self.expr(lookup.source)) is not lookup.source:
                known = as_index(source)
                is_safe = known is not None and arithmetic.in_range(known, lookup.extent)
                self._leaves[lookup] = known if known is not None and is_safe else Lookup(source, lookup.extent)
        return arithmetic.substitute(index, self._leaves, unwrap=self._unwrap)

    def loops(self, loops: Iterable[Var]) -> tuple[Var, ...]:
        """The loops that take the place of `loops`."""
        return tuple(dict.fromkeys(new for old in loops for new in variables(self._leaves.get(old, old))))

    def _rebuild(self, node: Expr) -> Expr:
        if self._only_replaces and all(self._done[child] is child for child in node.children):
            return node
        match node:
            case Position(index):
                return position(self.index(index))
            case Negative(index):
                return below(self.index(index), 0)
            case Load(value, address, mask, dtype):
                load = Load(value, self.index(address), self._done[mask], dtype)
                return self._on_load(load) if self._on_load else load
            case Reduce(combiner, over, body):
                return type(node)(combiner, sorted_loops(self.loops(over)), self._done[body])
            case Dot(over, body, key):
                return Dot(self.loops(over), self._done[body], self._done[key])
            case Attend(form, over, body, value, needed):
                return Attend(form, self.loops(over), self._done[body], value and self._done[value], self._done[needed])
            case Moment(kind, over, body):
                return Moment(kind, sorted_loops(self.loops(over)), self._done[body])
            case Scan(combiner, step, body):
                return Scan(combiner, self.index(step), self._done[body])
            case Switch(index, cases):
                return switch(self.index(index), [self._done[case] for case in cases])
            case Op(name, old, dtype) if (args := tuple(self._done[arg] for arg in old)) != old:
                if name == "cast":
                    return args[0].to(dtype)
                if name == "bitcast":
                    return Op(name, args, dtype)
                return where(*args) if name == "where" else apply(name, *args)
        return node


class _Unrolling(dict[Expr, Expr]):
    """The nodes that a `Rewriter` of components has done. No node binds a component, so those without one stay."""

    def __init__(self, components: frozenset[Var | Lookup]) -> None:
        self._components = components

    def __contains__(self, node: Any) -> bool:
        return self._components.isdisjoint(node.loops) or super().__contains__(node)

    def __missing__(self, node: Expr) -> Expr:
        return node


def guarded(expr: Expr, condition: Expr) -> Expr:
    """`expr`, reading memory only where `condition` holds."""
    if condition is TRUE:
        return expr
    return Rewriter(on_load=lambda load: Load(load.value, load.address, load.mask & condition, load.dtype)).expr(expr)
