"""Nests: statements on their way to becoming one kernel, and the rules for joining two."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..ir.arithmetic import less
from ..ir.expr import Expr, Load, Product, Reduce, Scan
from ..ir.index import Component, Index, Var, hint, stride_along, variables
from ..ir.kernel import Kernel
from ..ir.layout import iterations
from ..ir.statements import Check, Define, Partial, Statement, Store, Update, roots_of
from ..ir.traversal import Rewriter, postorder
from ..ir.values import Host, Value
from ..machine import Machine
from .accesses import races
from .lag import with_lag
from .loops import Unifier, address_order, all_loops, coalescing, outermost_first, substituted
from .refusals import Obstacle, Refusal
from .short_loops import as_components, components_between, is_short, obvious_components, unrolled

# From the first sizes on, a kernel is cut where little has to go through memory. From the second, it is cut anywhere.
_MANY_STREAMS, _MANY_NODES, _NODES_PER_SPILL = 40, 600, 200
_MOST_STREAMS, _MOST_NODES, _MOST_CHECKS = 100, 3000, 16
_TILED_SIDE = 256


@dataclass(frozen=True)
class Surroundings:
    """What joining two nests needs to know about the rest of the program."""

    machine: Machine
    names: Iterator[str]  # For new loops.
    home: Mapping[Value, Value]  # For values that are to share memory, the first of them.
    inputs: Container[Value]  # The homes that are inputs.
    in_memory: Container[Value | Host]  # The values that are stored however the statements are grouped.
    is_pending: Callable[[Value], bool]  # Whether the statement that is being placed, or a later one, reads a value.


@dataclass(frozen=True)
class Nest:
    """Statements over shared loops. What one defines, the others have inlined."""

    statements: tuple[Statement, ...]
    rows: frozenset[Var] | None  # None as long as no reduction or scan has told rows from columns.
    is_unrolled: bool = False

    @staticmethod
    def of(statement: Statement, machine: Machine) -> Nest:
        if isinstance(statement, Partial):
            return Nest((statement,), frozenset(statement.over), bool(statement.components))
        has_rows = statement.reduced or statement.scanned
        nest = Nest((statement,), frozenset(statement.axes).difference(statement.scanned) if has_rows else None)
        return nest._unrolled(obvious_components(statement, machine))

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

    @functools.cached_property
    def elements(self) -> dict[tuple[Value, Index], Expr]:
        """What one iteration defines, by value and address."""
        defines = (each for store in self.stores.values() if isinstance(store, Define) for each in store.instances)
        return {(define.result, define.address): define.body for define in defines}

    @property
    def reduces(self) -> bool:
        return any(isinstance(node, Reduce) for node in self.nodes)

    def joined(self, later: Nest, around: Surroundings) -> Nest:
        """The fusion of both nests."""
        for statement in (*self.statements, *later.statements):
            if statement.attends:
                raise Refusal(Obstacle.ATTENTION)
            if statement.scatters:
                raise Refusal(Obstacle.SCATTER)
            if isinstance(statement, Update) and statement.destination in self.stores:
                raise Refusal(Obstacle.INCOMPLETE, statement.destination)
        first, second = self._with_matching_components(later)
        unifier = first._unified(second, around.names)
        first, second = first._substituted(unifier.first), second._substituted(unifier.second)
        if first.rows is not None and second.rows is not None and first.rows != second.rows:
            raise Refusal(Obstacle.DIMENSIONS)
        rewriter = Rewriter(on_load=first._forwarded)
        statements = (*first.statements, *(first._credited(each).rewritten(rewriter) for each in second.statements))
        nest = Nest(
            statements, second.rows if first.rows is None else first.rows, first.is_unrolled or second.is_unrolled
        )
        nest._require_levels(first, second)
        nest._require_moderate_size(first, around)
        nest._require_stores_along_rows(around)
        try:
            nest._require_safe_writes(around)
        except Refusal:
            # With its few channels written out, a stencil's outermost axis is one that a ring can run along.
            order = outermost_first(nest.loops, nest.statements)
            nest = nest._unrolled(as_components(itertools.takewhile(lambda var: is_short(var.extent), order)))
            nest._require_safe_writes(around)
        return nest

    def _unrolled(self, substitution: Mapping[Var, Index]) -> Nest:
        """The nest with components in place of parts of its loops, if it can have those."""
        if not substitution or (statements := unrolled(self.statements, substitution)) is None:
            return self
        rows = frozenset(var for var in Rewriter(substitution).loops(self.rows or ()) if type(var) is not Component)
        return Nest(tuple(statements), None if self.rows is None else rows, is_unrolled=True)

    def _with_matching_components(self, later: Nest) -> tuple[Nest, Nest]:
        """Both nests, with the short loops written out that only one of them runs through as a value is handed on."""
        links = [load for load in later.loads if load.value in self.stores and address_order(load.address) is not None]
        if not links or not self._is_vector_work(later, links):
            return self, later
        load = max(links, key=lambda each: hint(iterations(address_order(each.address) or ())))
        stored = self.stores[load.value].address
        ours = components_between(stored, load.address, sum(each.value is load.value for each in links))
        theirs = components_between(load.address, stored, len(self.stores[load.value].instances))
        # The reader's other loops repeat the value. They may match the columns of its producer, or be its own.
        rest = [var for var in later.loops if var not in load.loops and (later.rows is None or var in later.rows)]
        if iterations(rest) != iterations([var for var in self.loops if var not in variables(stored)]):
            theirs |= as_components(var for var in rest if is_short(var.extent))
        return self._unrolled(ours), later._unrolled(theirs)

    def _is_vector_work(self, later: Nest, links: Sequence[Load]) -> bool:
        """Whether the nests treat a short axis as a whole. A small batch that only shares a broadcast value is not."""
        is_shared = not {load.value for load in self.loads}.isdisjoint(load.value for load in later.loads)
        return self.is_unrolled or later.is_unrolled or is_shared or len(links) > len({load.value for load in links})

    def _substituted(self, substitution: Mapping[Var, Index]) -> Nest:
        if all(var is new for var, new in substitution.items()):
            return self
        rows = None if self.rows is None else frozenset(Rewriter(substitution).loops(self.rows))
        return Nest(tuple(substituted(self.statements, substitution)), rows, self.is_unrolled)

    def _unified(self, later: Nest, names: Iterator[str]) -> Unifier:
        """Line the loops up by the largest access that both make."""
        links = [(self.stores[b.value].address, b.address) for b in later.loads if b.value in self.stores]
        read = {load.value for load in later.loads}
        shared = [load for load in self.loads if load.value in read]
        links += [(a.address, b.address) for a in shared for b in later.loads if a.value is b.value]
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
            raise Refusal(Obstacle.LOOPS)
        return unifier

    def _ordered(self, loops: list[Var]) -> list[Var]:
        if len(loops) < 2:
            return loops
        return sorted(outermost_first(loops, self.statements), key=lambda var: var not in (self.rows or ()))

    def _forwarded(self, load: Load) -> Expr:
        if load.value not in self.stores:
            return load
        body = self.elements.get((load.value, load.address))
        if body is None or body.dtype != load.dtype:
            raise Refusal(Obstacle.OTHER_ITERATION, load.value)
        return body

    def _credited(self, reader: Statement) -> Statement:
        """`reader`, with the origins of the values that are forwarded to it, which may never be stored."""
        stores = (self.stores[load.value] for load in reader.loads if load.value in self.stores)
        absorbed = dict.fromkeys(origin for store in stores for origin in store.origins if origin not in reader.origins)
        return replace(reader, origins=(*absorbed, *reader.origins)) if absorbed else reader

    def _require_levels(self, *parts: Nest) -> None:
        loops = set(self.loops)
        if any(part.rows is not None and set(part.loops) != loops for part in parts):
            raise Refusal(Obstacle.REPEATED_REDUCTION)
        kinds = {type(node) for node in self.nodes if isinstance(node, Reduce | Scan)}
        is_per_row = all(isinstance(each, Store) and set(each.axes) == self.rows for each in self.statements)
        if Product in kinds and (len(kinds) > 1 or not is_per_row):
            raise Refusal(Obstacle.PRODUCT_RESULT)
        operands = postorder(node.body for node in self.nodes if isinstance(node, Product))
        if any(isinstance(node, Product) for node in operands):
            raise Refusal(Obstacle.PRODUCT_OPERAND)
        steps = {node.step for node in self.nodes if isinstance(node, Scan)}
        if len(steps) > 1:
            raise Refusal(Obstacle.SCAN_DIRECTIONS)
        if any(len(variables(step)) > 1 for step in steps):
            raise Refusal(Obstacle.SCAN_SPLIT)
        levels = (loops, self.rows) if self.reduces else (loops,)
        if any(set(store.axes) not in levels for store in self.stores.values()):
            raise Refusal(Obstacle.SIZES)
        checks = [statement for statement in self.statements if isinstance(statement, Check)]
        if not all(less(0, var.extent) for check in checks for var in loops.difference(check.loops)):
            raise Refusal(Obstacle.EMPTY_CHECK)
        if len({store.run for store in self.stores.values() if isinstance(store, Partial)}) > 1:
            raise Refusal(Obstacle.PARTIALS)

    def _require_moderate_size(self, first: Nest, around: Surroundings) -> None:
        """Refuses a large kernel if cutting it after `first` moves few bytes for its work, and a huge one always."""
        streams = len({load.value for load in self.loads}) + sum(value in around.in_memory for value in self.stores)
        nodes, checks = len(self.nodes), sum(isinstance(statement, Check) for statement in self.statements)
        live = (s for value, s in first.stores.items() if value not in around.in_memory and around.is_pending(value))
        is_cheap_cut = sum(len(store.instances) for store in live) * _NODES_PER_SPILL <= max(nodes, _MANY_NODES)
        most_streams, most_nodes = (_MANY_STREAMS, _MANY_NODES) if is_cheap_cut else (_MOST_STREAMS, _MOST_NODES)
        if streams > most_streams or nodes > most_nodes or checks > _MOST_CHECKS:
            raise Refusal(Obstacle.TOO_LARGE)

    def _require_stores_along_rows(self, around: Surroundings) -> None:
        """Refuses a large transposed store beside a row's reduction. Alone, it goes through the cache in tiles."""
        rows = self.rows or frozenset()
        columns = [var for var in self.loops if var not in rows]
        if not around.machine.has_threads or min(hint(iterations(rows)), hint(iterations(columns))) < _TILED_SIDE:
            return

        def runs_down(address: Index) -> bool:
            return any(stride_along(address, var) == 1 for var in rows) and not {*variables(address)} <= rows

        for value, store in self.stores.items():
            is_stored = value in around.in_memory and not isinstance(store, Partial)
            if is_stored and runs_down(store.address) and not any(runs_down(load.address) for load in self.loads):
                raise Refusal(Obstacle.TRANSPOSED, value)

    def _require_safe_writes(self, around: Surroundings) -> None:
        home = around.home
        in_place = [(home[value], store) for value, store in self.stores.items() if home.get(value, value) is not value]
        if len({owner for owner, _ in in_place}) < len(in_place):
            raise Refusal(Obstacle.ONE_TENSOR)
        has_check = any(isinstance(statement, Check) for statement in self.statements)
        for owner, _ in in_place:
            if has_check and owner in around.inputs and owner.device.type == "cpu":  # A GPU's failed check is fatal.
                raise Refusal(Obstacle.FAILED_CHECK, owner)
        for owner, store in in_place:
            if any(home.get(load.value) is owner and races(store, load, self.statements) for load in self.loads):
                if around.machine.has_threads and with_lag(self.kernel(self.stores, owner.device), home):
                    return
                raise Refusal(Obstacle.OVERWRITTEN, owner)

    def kernel(self, needed: Container[Value | Host], device: torch.device) -> Kernel:
        """The kernel that stores those of its values that are `needed` outside."""
        statements = [s for s in self.statements if not isinstance(s, Store) or s.result in needed]
        name = _name(origin.operator for statement in statements for origin in statement.origins)
        if (first := self.statements[0]).attends:
            heads, keys = first.loops, first.reduced
            return Kernel(name=name, device=device, parallel_axes=heads, reduction_axes=keys, statements=(first,))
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
            is_unrolled=self.is_unrolled,
        )


def _name(operators: Iterator[str]) -> str:
    words = (operator.split(".")[:2][-1].removeprefix("_foreach").strip("_") for operator in operators)
    safe = (word for word in words if word.isascii() and word.isidentifier())
    return "_".join(["fused", *dict.fromkeys(safe)])[:80]
