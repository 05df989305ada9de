"""The pass that makes one statement of a product, a softmax or an exponential of its result, and a second product.

Other readers of those scores, such as their logsumexp or the other products of a backward pass, compute them again in
statements of their own. So no matrix of scores is stored, and memory grows with the length and not with its square.
The pass comes before inlining, while each operator is still a node of its own.
"""

import functools
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import torch

from ..ir.arithmetic import less
from ..ir.expr import (
    HALF_TYPES,
    TRUE,
    Attend,
    AttentionForm,
    Dot,
    Expr,
    Load,
    Op,
    Reduce,
    apply,
    position,
    uncast,
    where,
)
from ..ir.index import Var, hint
from ..ir.layout import axes, loops_of
from ..ir.program import Call, Node, Program, defined_by, producers_of
from ..ir.statements import Check, Define
from ..ir.traversal import Rewriter, postorder
from ..ir.values import Host, Origin, Value, View
from ..machine import Machine, Machines
from .inline import live_nodes

_PRODUCTS = ("aten.mm.default", "aten.bmm.default")
_LEAST_QUERIES = 16  # They are the lanes of a CPU's vectors, and the least side of a GPU's product.
_MOST_DEPTH = 48  # It bounds the recursion.

_Producers = Mapping[Value | Host, Node]


def fuse_attention(program: Program, machines: Machines) -> Program:
    nodes = live_nodes(program.nodes, program)
    producers = producers_of(nodes)
    weights = _downstream([node for node in nodes if _is_exponential(node, producers)], nodes)
    ends = [node for node in nodes if _is_product(node) and _matrices(node)[0].value in weights]
    stored: set[Node] = set()
    while found := _attempt(ends, nodes, functools.partial(_Match, producers, stored, machines)):
        fused = [part for node in nodes for part in (found[node].statements if node in found else [node])]
        # Checks do not count as readers, since inlining gives them expressions of their own.
        live = live_nodes([node for node in fused if not isinstance(node, Check)], program)
        if not (still_read := {node for each in found.values() for node in each.absorbed}.intersection(live)):
            return replace(program, nodes=tuple(fused))
        stored |= still_read
    return program


def _attempt(ends: Sequence[Call], nodes: Sequence[Node], new_match: Any) -> dict[Node, "_Match"]:
    """The products that end an attention, and the reductions of those attentions' scores."""
    found: dict[Node, _Match] = {call: match for call in ends if (match := new_match(call)).as_product(call)}
    scores = _downstream([node for each in found.values() for node in each.absorbed if _is_product(node)], nodes)
    for node in nodes if found else ():
        reads_scores = isinstance(node, Define) and any(load.value in scores for load in node.loads)
        if reads_scores and (match := new_match(node)).as_reduction(node):
            found[node] = match
    return found


def _downstream(sources: Sequence[Node], nodes: Sequence[Node]) -> set[Value | Host]:
    """The results of `sources`, and what pointwise statements compute from those."""
    values = {value for node in sources for value in defined_by(node)}
    for node in nodes if values else ():
        if _is_pointwise(node) and any(load.value in values for load in node.loads):
            values.add(node.result)
    return values


def _is_pointwise(node: Node | None) -> TypeGuard[Define]:
    return isinstance(node, Define) and not node.reduced and not node.scanned and node.result.layout.is_nested


def _is_exponential(node: Node, producers: _Producers) -> bool:
    if not _is_pointwise(node):
        return False
    body = uncast(node.body)
    return (isinstance(body, Op) and body.name == "exp") or _as_softmax(body, producers) is not None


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


def _producer(load: Expr, producers: _Producers) -> Node | None:
    """The node that gives the loaded element as it is."""
    is_plain = isinstance(load, Load) and load.mask is TRUE and load.dtype == load.value.dtype
    return producers.get(load.value) if isinstance(load, Load) and is_plain else None


class _Softmax(NamedTuple):
    form: AttentionForm
    score: Expr
    over: Var


def _as_softmax(weight: Expr, producers: _Producers) -> _Softmax | None:
    """The parts of `weight`, if it is spelled as the rules for softmax spell it."""
    defines = (_producer(node, producers) for node in postorder([weight]))
    reductions = {
        each.body.combiner: each for each in defines if isinstance(each, Define) and type(each.body) is Reduce
    }
    if reductions.keys() != {"maximum", "add"}:
        return None
    peak, total = reductions["maximum"], reductions["add"]
    score, over = peak.body.operands()[0], peak.reduced
    if len(over) != 1 or score.dtype != torch.float32 or total.body.dtype != torch.float32:
        return None
    power = apply("exp", score - peak.element)
    plain = power * (1 / total.element)
    forms: dict[Expr, AttentionForm] = {plain: "softmax", where(peak.element.eq(-math.inf), 0, plain): "safe_softmax"}
    if weight not in forms or total.body is not Reduce("add", over, power):
        return None
    return _Softmax(forms[weight], score, over[0])


class _Match:
    """An attempt to read one node as an `Attend`. The results of the `stored` nodes are loaded, not computed again."""

    def __init__(self, producers: _Producers, stored: Container[Node], machines: Machines, end: Node) -> None:
        (result,) = defined_by(end)
        assert isinstance(result, Value)
        self._producers, self._stored, self._result, self._end = producers, stored, result, end
        self._machine: Machine = machines(result.device)
        self._expansions: dict[Load, Expr] = {}
        self.absorbed: dict[Node, None] = {}  # The nodes whose work it takes over.
        self.statements: list[Define] = []

    def as_product(self, product: Call) -> bool:
        weights, values, result = _matrices(product)
        *batch, query, feature = at = axes(result.sizes)
        assert isinstance(query, Var)
        key = Var("key", weights.sizes[-1])
        weight = Load.of(weights, (*batch, query, key))
        form, score, _ = self._softmax(weight, key) or _Softmax("add", weight.to(torch.float32), key)
        value = Load.of(values, (*batch, key, feature)).to(torch.float32)
        if hint(result.sizes[-1]) > self._machine.widest_head or not (
            body := self._attend(form, score, value, query, key)
        ):
            return False
        wide = replace(self._result, name=f"{self._result}.wide", dtype=body.dtype)
        address = result.layout.address(at)
        attention = Define(result=self._result, loops=loops_of(at), address=address, body=body, origins=self._origins())
        self.statements = [attention]
        if result.dtype != body.dtype:
            sums = replace(attention, result=wide)
            self.statements = [sums, replace(attention, body=sums.element.to(result.dtype), origins=(product.origin,))]
        return True

    def as_reduction(self, node: Define) -> bool:
        match node.body, node.loops:
            case Reduce("add" | "maximum" as form, (key,), score), (*_, query) if type(node.body) is Reduce:
                if score.dtype == torch.float32 and (body := self._attend(form, score, None, query, key)):
                    self.statements = [replace(node, body=body, origins=self._origins())]
        return bool(self.statements)

    def _softmax(self, load: Load, key: Var) -> _Softmax | None:
        """The softmax along `key` whose result, perhaps copied or rounded, is loaded."""
        passed: dict[Node, None] = {}
        while _is_pointwise(define := _producer(load, self._producers)) and define not in self._stored:
            passed[define] = None
            body = uncast(define.body) if define.body.dtype == self._result.dtype else define.body
            loops = define.iteration_of(load.address)
            if isinstance(body, Load) and isinstance(source := Rewriter(loops).expr(body), Load):
                load = source
                continue
            if not (softmax := _as_softmax(body, self._producers)):
                break
            others = (position(index).loops for var, index in loops.items() if var is not softmax.over)
            if loops[softmax.over] is key and softmax.over.extent == key.extent and all(key not in e for e in others):
                self.absorbed |= passed
                return softmax._replace(score=Rewriter(loops).expr(softmax.score))
            break
        return None

    def _attend(self, form: AttentionForm, score: Expr, value: Expr | None, query: Var, key: Var) -> Attend | None:
        if hint(query.extent) < _LEAST_QUERIES or not (less(1, query.extent) and less(1, key.extent)):
            return None
        score = Rewriter(on_load=functools.partial(self._expanded, query, key, 0)).expr(score)
        terms = (node.over[0] for node in postorder([score]) if isinstance(node, Dot))
        return Attend(form, over, score, value, TRUE) if len(over := (key, *terms)) > 1 else None

    def _expanded(self, query: Var, key: Var, depth: int, load: Load) -> Expr:
        """What computes the loaded element, if that is one of a matrix as large as the scores."""
        node = _producer(load, self._producers)
        is_large = hint(load.value.layout.numel) >= hint(query.extent * key.extent)
        if node is None or node in self._stored or not is_large or depth > _MOST_DEPTH:
            return load
        if load not in self._expansions:
            element: Expr = self._dot(node, load, query, key) if _is_product(node) else load
            if _is_pointwise(node):
                deeper = functools.partial(self._expanded, query, key, depth + 1)
                element = Rewriter(node.iteration_of(load.address), on_load=deeper).expr(node.body)
            self._expansions[load] = element
            if element is not load:
                self.absorbed[node] = None
        return self._expansions[load]

    def _dot(self, product: Call, load: Load, query: Var, key: Var) -> Expr:
        left, right, _ = _matrices(product)
        term = Var(f"term{len(self._expansions)}", left.sizes[-1])
        if hint(term.extent) > self._machine.widest_head or (
            load.dtype in HALF_TYPES and not self._machine.multiplies_halves
        ):
            return load
        *batch, row, column = load.value.layout.coordinates(load.address)
        factors = (Load.of(left, (*batch, row, term)), Load.of(right, (*batch, term, column)))
        for ours, theirs in (factors, factors[::-1]):
            if ours.loops & {query, key} == {query} and theirs.loops & {query, key} == {key}:
                return Dot((term,), ours.to(torch.float32), theirs.to(torch.float32)).to(load.dtype)
        return load

    def _origins(self) -> tuple[Origin, ...]:
        return (*dict.fromkeys(node.origin for node in self.absorbed), self._end.origin)
