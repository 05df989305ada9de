"""Nests: statements on their way to becoming one kernel, and the rules for joining two."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from ..ir.arithmetic import less
from ..ir.expr import Expr, Load, Product, Reduce, Scan
from ..ir.index import Index, Var, hint
from ..ir.kernel import Kernel
from ..ir.layout import iterations
from ..ir.statements import Check, Define, Partial, Statement, Store, Update, roots_of
from ..ir.traversal import Rewriter, postorder
from ..ir.values import Host, Value
from .accesses import races
from .loops import Unifier, address_order, all_loops, coalescing, outermost_first, substituted, variables

_MOST_VALUES, _MOST_NODES, _MOST_CHECKS = 40, 600, 16


class Refusal(Exception):
    """Why two nests stay apart."""


@dataclass(frozen=True)
class Nest:
    """Statements over shared loops. What one defines, the others have inlined."""

    statements: tuple[Statement, ...]
    rows: frozenset[Var] | None  # None as long as no reduction or scan has told rows from columns.

    @staticmethod
    def of(statement: Statement) -> Nest:
        if isinstance(statement, Partial):
            return Nest((statement,), frozenset(statement.over))
        has_rows = statement.reduced or statement.scanned
        return Nest((statement,), frozenset(statement.loops).difference(statement.scanned) if has_rows else None)

    @functools.cached_property
    def loops(self) -> list[Var]:
        return all_loops(self.statements)

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return list(postorder(roots_of(self.statements)))

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @functools.cached_property
    def stores(self) -> dict[Value, Store]:
        return {statement.result: statement for statement in self.statements if isinstance(statement, Store)}

    @property
    def reduces(self) -> bool:
        return any(isinstance(node, Reduce) for node in self.nodes)

    def joined(self, later: Nest, names: Iterator[str], home: Mapping[Value, Value], inputs: Container[Value]) -> Nest:
        """The fusion of both nests. `home` tells which values are to share memory, `inputs` which homes are inputs."""
        for statement in (*self.statements, *later.statements):
            if statement.attends:
                raise Refusal("attention has loops of its own")
            if statement.scatters:
                raise Refusal("a scatter has a loop order of its own")
            if isinstance(statement, Update) and statement.destination in self.stores:
                raise Refusal(f"{statement.destination} must be complete before it is updated")
        unifier = self._unified(later, names)
        first, second = self._substituted(unifier.first), later._substituted(unifier.second)
        if first.rows is not None and second.rows is not None and first.rows != second.rows:
            raise Refusal("they reduce along different dimensions")
        rewriter = Rewriter(on_load=first._forwarded)
        statements = (*first.statements, *(first._credited(each).rewritten(rewriter) for each in second.statements))
        nest = Nest(statements, second.rows if first.rows is None else first.rows)
        nest._require_levels(first, second)
        nest._require_safe_writes(home, inputs)
        return nest

    def _substituted(self, substitution: Mapping[Var, Index]) -> Nest:
        if all(var is new for var, new in substitution.items()):
            return self
        rows = None if self.rows is None else frozenset(Rewriter(substitution).loops(self.rows))
        return Nest(tuple(substituted(self.statements, substitution)), rows)

    def _unified(self, later: Nest, names: Iterator[str]) -> Unifier:
        """Line the loops up by the largest access that both make."""
        links = [(self.stores[b.value].address, b.address) for b in later.loads if b.value in self.stores]
        links += [(a.address, b.address) for a in self.loads for b in later.loads if a.value is b.value]
        orders = [
            (a, b) for x, y in links if (a := address_order(x)) is not None and (b := address_order(y)) is not None
        ]
        matching = ((a, b) for a, b in orders if iterations(a) == iterations(b))
        ours, theirs = max(matching, key=lambda pair: hint(iterations(pair[0])), default=([], []))
        our_rest, their_rest = (
            nest._ordered([v for v in nest.loops if v not in used]) for nest, used in ((self, ours), (later, theirs))
        )
        unifier = Unifier(names)
        if not our_rest:
            unifier.second.update({var: unifier.fresh(var.extent) for var in their_rest})
        if not unifier.match(ours, theirs) or (our_rest and their_rest and not unifier.match(our_rest, their_rest)):
            raise Refusal("their loops do not match")
        return unifier

    def _ordered(self, loops: list[Var]) -> list[Var]:
        if len(loops) < 2:
            return loops
        return sorted(outermost_first(loops, self.statements), key=lambda var: var not in (self.rows or ()))

    def _forwarded(self, load: Load) -> Expr:
        store = self.stores.get(load.value)
        if store is None:
            return load
        if not isinstance(store, Define) or store.address != load.address or store.body.dtype != load.dtype:
            raise Refusal(f"{load.value} is read in other iterations than it is written in")
        return store.body

    def _credited(self, reader: Statement) -> Statement:
        """`reader`, with the origins of the values that are forwarded to it, which may never be stored."""
        stores = (self.stores[load.value] for load in reader.loads if load.value in self.stores)
        absorbed = dict.fromkeys(origin for store in stores for origin in store.origins if origin not in reader.origins)
        return replace(reader, origins=(*absorbed, *reader.origins)) if absorbed else reader

    def _require_levels(self, *parts: Nest) -> None:
        loops = set(self.loops)
        if any(part.rows is not None and set(part.loops) != loops for part in parts):
            raise Refusal("a reduction would be repeated")
        kinds = {type(node) for node in self.nodes if isinstance(node, Reduce | Scan)}
        is_per_row = all(isinstance(each, Store) and set(each.loops) == self.rows for each in self.statements)
        if Product in kinds and (len(kinds) > 1 or not is_per_row):
            raise Refusal("a matrix product takes only pointwise work on its result")
        operands = postorder(node.body for node in self.nodes if isinstance(node, Product))
        if any(isinstance(node, Product) for node in operands):
            raise Refusal("a matrix product needs its operands complete")
        steps = {node.step for node in self.nodes if isinstance(node, Scan)}
        if len(steps) > 1:
            raise Refusal("their scans run in opposite directions")
        if any(len(variables(step)) > 1 for step in steps):
            raise Refusal("a scanned dimension would be split")
        levels = (loops, self.rows) if self.reduces else (loops,)
        if any(set(store.loops) not in levels for store in self.stores.values()):
            raise Refusal("they have different sizes")
        checks = [statement for statement in self.statements if isinstance(statement, Check)]
        if not all(less(0, var.extent) for check in checks for var in loops.difference(check.loops)):
            raise Refusal("a check would be skipped if a size were 0")
        if len({store.run for store in self.stores.values() if isinstance(store, Partial)}) > 1:
            raise Refusal("their partial results cover different rows")
        values = {load.value for load in self.loads} | self.stores.keys()
        if len(values) > _MOST_VALUES or len(self.nodes) > _MOST_NODES or len(checks) > _MOST_CHECKS:
            raise Refusal("the kernel would be too large")

    def _require_safe_writes(self, home: Mapping[Value, Value], inputs: Container[Value]) -> None:
        in_place = [(home[value], store) for value, store in self.stores.items() if home.get(value, value) is not value]
        if len({owner for owner, _ in in_place}) < len(in_place):
            raise Refusal("both write to one tensor")
        has_check = any(isinstance(statement, Check) for statement in self.statements)
        for owner, store in in_place:
            if has_check and owner in inputs and owner.device.type == "cpu":  # On a GPU a failed check is fatal.
                raise Refusal(f"{owner} must stay unchanged if a check fails")
            if any(home.get(load.value) is owner and races(store, load, self.statements) for load in self.loads):
                raise Refusal(f"{owner} would be overwritten while it is read")

    def kernel(self, needed: Container[Value | Host], device: torch.device) -> Kernel:
        """The kernel that stores those of its values that are `needed` outside."""
        statements = [s for s in self.statements if not isinstance(s, Store) or s.result in needed]
        name = _name(origin.operator for statement in statements for origin in statement.origins)
        if (first := self.statements[0]).attends:
            roles = {"parallel_axes": first.loops, "reduction_axes": first.reduced}
            return Kernel(name=name, device=device, statements=self.statements, **roles)
        order = outermost_first(self.loops, statements)
        rows = [var for var in order if self.rows is None or var in self.rows]
        columns = [var for var in order if var not in rows]
        renaming = coalescing(statements, ("r", rows), ("c", columns))
        return Kernel(
            name=name,
            device=device,
            parallel_axes=tuple(var for old in rows for var in variables(renaming[old])),
            reduction_axes=tuple(var for old in columns for var in variables(renaming[old])),
            statements=tuple(substituted(statements, renaming)),
        )


def _name(operators: Iterator[str]) -> str:
    words = (operator.split(".")[:2][-1].removeprefix("_foreach").strip("_") for operator in operators)
    safe = (word for word in words if word.isascii() and word.isidentifier())
    return "_".join(["fused", *dict.fromkeys(safe)])[:80]
