"""Deciding which pointwise values are computed where they are used."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from ..ir.expr import TRUE, Expr, Load, Op, Product, work_of
from ..ir.index import hint
from ..ir.layout import iterations
from ..ir.program import Call, Node, Program, defined_by, has_effect, updates_of, used_by
from ..ir.statements import Check, Define, Statement
from ..ir.traversal import Rewriter, guarded, loads_in
from ..ir.values import Host, Origin, Value
from ..machine import Machines
from .accesses import borrows_in
from .loops import address_order, all_loops, size_of

# Beyond these an expression becomes a statement of its own, which bounds kernels, lifetimes and recursion.
_MOST_WORK, _MOST_STREAMS, _MOST_DEPTH = 400, 8, 32
_MOST_RESHAPES = 3  # Each multiplies the length of an address.


@dataclass(frozen=True)
class _Cost:
    """The cost of one element of a value, with all that is inlined into it."""

    work: int
    streams: frozenset[Value]  # The values of about its own size that it reads.
    reads: bool
    depth: int
    reshapes: int


def inline(program: Program, machines: Machines) -> Program:
    nodes = live_nodes(program.nodes, program)
    expander = _Expander(_choose(nodes, program, machines))
    kept: list[Node] = []
    conditions: set[Expr] = {TRUE}
    for node in nodes:
        if isinstance(node, Call):
            kept.append(node)
        elif not (isinstance(node, Define) and node.result in expander.gone):
            statement = expander.statement(node)
            if not isinstance(statement, Check) or statement.body not in conditions:
                kept.append(statement)
            if isinstance(statement, Check):
                conditions.add(statement.body)
    return replace(program, nodes=tuple(live_nodes(kept, program)))


def with_replaced(program: Program, replacements: Mapping[Node, Iterable[Node]], machines: Machines) -> Program:
    """The program with other nodes in place of some updates, whose destinations may then be inlined."""
    if not replacements:
        return program
    nodes = tuple(new for node in program.nodes for new in replacements.get(node, [node]))
    return inline(replace(program, nodes=nodes), machines)


def live_nodes(nodes: tuple[Node, ...] | list[Node], program: Program) -> list[Node]:
    needed = set(program.left_to_caller)
    live = []
    for node in reversed(nodes):
        if has_effect(node) or not needed.isdisjoint(defined_by(node)):
            needed.update(used_by(node))
            live.append(node)
    return live[::-1]


def always_in_memory(program: Program) -> set[Value | Host]:
    """The values that the caller, a library call or an update takes from memory."""
    found = set(program.left_to_caller)
    found.update(value for borrowed in borrows_in(program).values() for value in borrowed)
    for node in program.nodes:
        found.update(used_by(node) if isinstance(node, Call) else updates_of(node).values())
    return found


def _choose(nodes: list[Node], program: Program, machines: Machines) -> tuple[dict[Value, Define], set[Value]]:
    """The values to inline, and those among them that are needed in memory all the same."""
    in_memory = always_in_memory(replace(program, nodes=tuple(nodes)))
    evaluations: dict[Value, list[int]] = defaultdict(list)
    for node in nodes:
        if isinstance(node, Statement):
            # A product computes each element of its large operand once for all its rows.
            streamed = loads_in((node.body.factors or ())[1:]) if isinstance(node.body, Product) else []
            for load in node.loads:
                if not _takes_whole_elements(load):
                    in_memory.add(load.value)
                elif not isinstance(node, Check):
                    loops = load.loops if load in streamed else all_loops([node])
                    evaluations[load.value].append(hint(iterations(loops)))
    inlined: dict[Value, Define] = {}
    costs: dict[Value, _Cost] = {}
    for node in nodes:
        if not isinstance(node, Define) or node.reduced or node.scanned or not node.result.layout.is_nested:
            continue
        value, cost = node.result, _cost(node, costs)
        # A scalar is computed once for each kernel, however long it takes.
        is_cheap = (cost.work <= machines(value.device).cheap_work and len(cost.streams) <= 1) or not node.loops
        is_used_once = len(evaluations[value]) <= 1 and sum(evaluations[value]) <= hint(iterations(node.loops))
        is_bounded = cost.work <= _MOST_WORK and len(cost.streams) <= _MOST_STREAMS and cost.depth <= _MOST_DEPTH
        is_bounded &= cost.reshapes < _MOST_RESHAPES
        if is_bounded and (is_cheap and not cost.reads if value in in_memory else is_cheap or is_used_once):
            inlined[value], costs[value] = node, cost
    return inlined, {value for value in inlined if value in in_memory}


def _takes_whole_elements(load: Load) -> bool:
    """Whether it loads what one iteration stored, or those bits as another type."""
    stored = load.value.elements.dtype
    return load.dtype == stored or (load.dtype.itemsize == stored.itemsize and torch.bool not in (load.dtype, stored))


def _cost(node: Define, costs: dict[Value, _Cost]) -> _Cost:
    work = work_of(each for each in node.nodes if each.loops or not node.loops)
    streams: set[Value] = set()
    reads, depth, reshapes = False, 0, 0
    for load in node.loads:
        inner = costs.get(load.value) or _Cost(0, frozenset([load.value]), True, 0, 0)
        work += inner.work if load.loops or not node.loops else 0
        reads, depth = reads or inner.reads, max(depth, inner.depth + 1)
        if load.value in costs:
            reshapes = max(reshapes, inner.reshapes + _divides(load))
        if load.loops and 4 * size_of(load) > hint(node.result.layout.numel):
            streams |= inner.streams
    return _Cost(work, frozenset(streams), reads, depth, reshapes)


def _divides(load: Load) -> bool:
    """Whether it takes a division to find which element is loaded."""
    return any(address_order(each) is None for each in load.value.elements.layout.coordinates(load.address))


class _Expander:
    """Expands from the consumer down, so that each body is visited once for each place it is read at."""

    def __init__(self, choice: tuple[dict[Value, Define], set[Value]]) -> None:
        self._inlined, in_memory = choice
        self.gone = self._inlined.keys() - in_memory
        self._expanded: dict[Load, tuple[Expr, dict[Origin, None]]] = {}

    def statement(self, statement: Statement) -> Statement:
        origins: dict[Origin, None] = {}
        expanded = statement.rewritten(Rewriter(on_load=lambda load: self._load(load, origins)))
        earlier = (origin for origin in origins if origin not in statement.origins)
        return replace(expanded, origins=(*earlier, *statement.origins))

    def _load(self, load: Load, origins: dict[Origin, None]) -> Expr:
        define = self._inlined.get(load.value)
        if define is None or not _takes_whole_elements(load):
            return load
        if load not in self._expanded:
            own = dict.fromkeys(define.origins)
            loops = define.iteration_of(load.address) if load.address != define.address else {}
            inner: dict[Origin, None] = {}
            body = Rewriter(loops, on_load=lambda each: self._load(each, inner)).expr(define.body)
            body = body if load.dtype == body.dtype else Op("bitcast", (body,), load.dtype)
            self._expanded[load] = guarded(body, load.mask), inner | own
        body, own = self._expanded[load]
        origins.update(own)
        return body
