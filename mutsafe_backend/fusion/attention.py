"""The pass that makes one statement of a product, pointwise work, a softmax and a second product.

No matrix of scores is then stored, so memory grows with the length and not with its square. The pass comes before
inlining, while each operator is still a node of its own.
"""

import heapq
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import torch

from ..ir.arithmetic import less
from ..ir.expr import HALF_TYPES, TRUE, Attend, Dot, Expr, Load, Op, Reduce, apply, position, where
from ..ir.index import Index, Var, hint
from ..ir.layout import axes, loops_of
from ..ir.program import Call, Node, Program, defined_by, used_by
from ..ir.statements import Check, Define
from ..ir.traversal import Rewriter, loads_in, postorder
from ..ir.values import Host, Origin, Value, View
from ..machine import Machines
from .inline import live_nodes

_PRODUCTS = ("aten.mm.default", "aten.bmm.default")
_LEAST_QUERIES = 16  # They are the lanes of the kernel's vectors.
_MOST_ABSORBED = 64  # It bounds the recursion.


def fuse_attention(program: Program, machines: Machines) -> Program:
    products = [node for node in program.nodes if _is_product(node)]
    candidates = [call for call in products if machines(_matrices(call)[2].value.device).fuses_attention]
    if len(candidates) < 2:
        return program
    uses = _Uses(program)
    fused: dict[Node, list[Node]] = {
        call: found for call in candidates if call in uses.position and (found := _Match(call, uses).statements())
    }
    return replace(program, nodes=tuple(part for node in program.nodes for part in fused.get(node, [node])))


def _is_product(node: Node | None) -> TypeGuard[Call]:
    if not isinstance(node, Call) or node.function not in _PRODUCTS:
        return False
    first, *rest = matrices = _matrices(node)
    if not all(isinstance(each, View) and each.dtype == each.value.dtype and not each.negated for each in matrices):
        return False
    is_alike = all((each.dtype, each.value.device) == (first.dtype, first.value.device) for each in rest)
    has_loops = all(less(1, size) for each in matrices for size in each.sizes[-2:]) and less(0, first.sizes[0])
    return is_alike and has_loops and first.dtype in (torch.float32, *HALF_TYPES)


def _matrices(product: Call) -> tuple[Any, ...]:
    """The left operand, the right one and the result."""
    return *product.args, product.returns[0].item


def _element(matrix: View, *at: Index) -> Load:
    return Load(matrix.value, matrix.layout.address(at), TRUE, matrix.dtype)


class _Uses:
    """Who defines and who reads each value. Checks do not count, since inlining gives them expressions of their own."""

    def __init__(self, program: Program) -> None:
        nodes = live_nodes(program.nodes, program)
        self.position = {node: place for place, node in enumerate(nodes)}
        self.producer = {value: node for node in nodes for value in defined_by(node)}
        self.readers: defaultdict[Value | Host, set[Node | None]] = defaultdict(set)
        for node in nodes:
            for value in () if isinstance(node, Check) else used_by(node):
                self.readers[value].add(node)
        for value in (*program.results, *program.obligations.values()):
            self.readers[value].add(None)

    def definition(self, load: Expr) -> Define | None:
        """The statement whose body gives the loaded element."""
        if not isinstance(load, Load) or load.mask is not TRUE or load.dtype != load.value.dtype:
            return None
        node = self.producer.get(load.value)
        return node if isinstance(node, Define) and load.value.layout.is_nested else None


class _Softmax(NamedTuple):
    score: Expr
    over: Var
    is_safe: bool
    statistics: tuple[Define, ...]


def _as_softmax(weight: Expr, uses: _Uses) -> _Softmax | None:
    """The parts of `weight`, if it is spelled as the rules for softmax spell it."""
    loads = {uses.definition(node): node for node in postorder([weight])}
    reductions = {each.body.combiner: each for each in loads if each and isinstance(each.body, Reduce)}
    if reductions.keys() != {"maximum", "add"}:
        return None
    peak, total = statistics = reductions["maximum"], reductions["add"]
    assert isinstance(peak.body, Reduce)
    score, over = peak.body.body, peak.body.over
    if len(over) != 1 or score.dtype != torch.float32 or any(loads[each] is not each.element for each in statistics):
        return None
    power = apply("exp", score - peak.element)
    plain = power * (1 / total.element)
    forms = (plain, where(peak.element.eq(-math.inf), 0, plain))
    if total.body is not Reduce("add", over, power) or not any(weight is form for form in forms):
        return None
    return _Softmax(score, over[0], weight is not plain, statistics)


class _Match:
    """An attempt to read one product as the end of an attention."""

    def __init__(self, product: Call, uses: _Uses) -> None:
        self._product, self._uses = product, uses
        self._weights, self._values, self._result = _matrices(product)
        self._at = axes(self._result.sizes)
        self._query, self._key = self._at[-2], Var("key", self._weights.sizes[-1])
        self._absorbed: set[Node | None] = {product}  # The nodes that only this attention needs.
        self._dots: dict[Load, Dot] = {}

    def statements(self) -> list[Node] | None:
        if hint(self._result.sizes[-2]) < _LEAST_QUERIES or not (softmax := self._softmax()):
            return None
        self._absorb_producers(softmax.score)
        score = Rewriter(on_load=self._expanded).expr(softmax.score)
        if not self._dots:
            return None
        *batch, _, feature = self._at
        value = _element(self._values, *batch, self._key, feature).to(torch.float32)
        body = Attend((self._key, *(dot.over[0] for dot in self._dots.values())), score, value, softmax.is_safe)
        result, loops = self._result.value, loops_of(self._at)
        wide = result if result.dtype == body.dtype else replace(result, name=f"{result}.wide", dtype=body.dtype)
        address = self._result.layout.address(self._at)
        attention = Define(result=wide, loops=loops, address=address, body=body, origins=self._origins())
        if wide is result:
            return [attention]
        rounded = attention.element.to(result.dtype)
        return [attention, replace(attention, result=result, body=rounded, origins=(self._product.origin,))]

    def _softmax(self) -> _Softmax | None:
        """The softmax along the keys whose result, perhaps copied or rounded, is the product's left operand."""
        load = _element(self._weights, *self._at[:-1], self._key)
        while (define := self._uses.definition(load)) and self._absorbs(define):
            body, loops = define.body, define.iteration_of(load.address)
            if isinstance(body, Op) and body.name == "cast" and body.dtype == self._result.dtype:
                body = body.args[0]
            if not isinstance(body, Load):
                break
            if not isinstance(source := Rewriter(loops).expr(body), Load):
                return None
            load = source
        else:
            return None
        if not (softmax := _as_softmax(body, self._uses)) or not all(map(self._absorbs, softmax.statistics[::-1])):
            return None
        others = (position(index).loops for var, index in loops.items() if var is not softmax.over)
        is_along_keys = loops[softmax.over] is self._key and softmax.over.extent == self._key.extent
        if not is_along_keys or any(self._key in each for each in others):
            return None
        return softmax._replace(score=Rewriter(loops).expr(softmax.score))

    def _absorbs(self, node: Node) -> bool:
        """Takes `node` in, if nothing else reads what it defines."""
        if is_ours := all(self._uses.readers[value] <= self._absorbed for value in defined_by(node)):
            self._absorbed.add(node)
        return is_ours

    def _absorb_producers(self, score: Expr) -> None:
        """Takes in the products and the pointwise matrices behind `score`, each after all of its readers."""
        uses, least = self._uses, hint(self._result.sizes[-2] * self._key.extent)
        pending: list[tuple[int, Node]] = []
        seen: set[Node] = set()

        def reach(body: Expr) -> None:
            for load in loads_in([body]):
                node = uses.producer.get(load.value)
                is_pointwise = isinstance(node, Define) and not node.reduced and not node.scanned
                is_large = hint(load.value.layout.numel) >= least
                if node and node not in seen and is_large and (is_pointwise or _is_product(node)):
                    seen.add(node)
                    heapq.heappush(pending, (-uses.position[node], node))

        reach(score)
        while pending and len(self._absorbed) < _MOST_ABSORBED:
            _, node = heapq.heappop(pending)
            if self._absorbs(node) and isinstance(node, Define):
                reach(node.body)

    def _expanded(self, load: Load) -> Expr:
        node = self._uses.producer.get(load.value)
        if node is None or node not in self._absorbed:
            return load
        if define := self._uses.definition(load):
            return Rewriter(define.iteration_of(load.address), on_load=self._expanded).expr(define.body)
        # Half-precision scores stay the library's, which has instructions for those on recent processors.
        if not _is_product(node) or load.mask is not TRUE or not load.dtype == load.value.dtype == torch.float32:
            return load
        if load not in self._dots:
            queries, keys, _ = _matrices(node)
            *batch, row, column = load.value.layout.coordinates(load.address)
            term = Var(f"term{len(self._dots)}", queries.sizes[-1])
            query, key = _element(queries, *batch, row, term), _element(keys, *batch, term, column)
            if self._key in query.loops or self._query in key.loops:
                return load
            self._dots[load] = Dot((term,), query, key)
        return self._dots[load]

    def _origins(self) -> tuple[Origin, ...]:
        nodes = sorted(filter(None, self._absorbed), key=self._uses.position.__getitem__)
        return (*dict.fromkeys(node.origin for node in nodes[:-1]), self._product.origin)
