"""Flash attention for a CPU: a tile of queries meets one tile of keys after another, under an online softmax.

Every scratch matrix has the queries along its rows. So they are the lanes of each vector, the softmax combines
nothing across lanes, and the micro-kernel reads keys and values where they lie.
"""

import math
from dataclasses import replace

import torch

from ...ir.arithmetic import ceildiv, minimum
from ...ir.expr import TRUE, Attend, Const, Dot, Expr, Load, Op, apply, const, where
from ...ir.index import Index, Var, stride_along
from ...ir.loops import (
    Assign,
    Axis,
    Fold,
    If,
    Instruction,
    Kind,
    Local,
    Loop,
    Matrix,
    Multiply,
    Perform,
    Read,
    Schedule,
    assign,
    loop,
    replaced,
    whole,
)
from ...ir.statements import Statement
from ...ir.traversal import loads_in, lookups_in, postorder
from ..rewriting import each_loop
from .matrices import Scratch, in_memory
from .transposes import WIDTH, staged_tiles

QUERIES, _KEYS = WIDTH, 64  # The sides of a tile of scores.
_WIDEST_VECTOR = 16


def attend_in_tiles(schedule: Schedule) -> Schedule:
    (statement,) = schedule.kernel.statements
    scratch = Scratch()
    schedule = each_loop(schedule, lambda nest: [_Tiles(statement, nest, scratch).loops()], over=statement.loops[-2])
    return replace(schedule, body=(*scratch.declarations, *schedule.body))


class _Tiles:
    """The instructions that take the place of the loops down to that over the queries."""

    def __init__(self, statement: Statement, nest: Loop, scratch: Scratch) -> None:
        assert isinstance(statement.body, Attend)
        self._statement, self._attend, self._scratch = statement, statement.body, scratch
        *self._heads, self._all_queries = nest.axes
        query, key, self._feature = self._all_queries.var, self._attend.over[0], statement.loops[-1]
        self._first_query, self._first_key = Var("queries", query.extent), Var("keys", key.extent)
        self._queries = Axis(query, self._first_query, minimum(self._first_query + QUERIES, self._all_queries.stop))
        self._keys = Axis(key, self._first_key, minimum(self._first_key + _KEYS, key.extent))
        # The micro-kernel works on whole vectors. The lanes beyond the last query are never read.
        self._lanes = ceildiv(self._queries.stop - self._first_query, _WIDEST_VECTOR) * _WIDEST_VECTOR
        self._count = self._keys.stop - self._first_key
        self._for_each_head: list[Instruction] = []
        self._for_each_tile: list[Instruction] = []

    def loops(self) -> Loop:
        feature, is_safe = self._feature, self._attend.is_safe
        sums = self._scratch.matrix("sums", feature.extent, QUERIES)
        peak, total = self._for_query("peak"), self._for_query("total")
        start = [
            self._cleared(sums, feature.extent),
            self._each_query(Assign((peak, total), (_float(-math.inf), _float(0)))),
        ]
        over_keys = loop(
            Kind.SEQUENTIAL, Axis(self._first_key, 0, self._keys.var.extent, _KEYS), *self._step(sums, peak, total)
        )
        result = self._at(sums, feature) * total
        finish = [
            self._each_query(assign(total, 1 / (where(total.eq(0), 1, total) if is_safe else total))),
            loop(Kind.PARALLEL, [self._queries, *whole([feature])], Perform((replace(self._statement, body=result),))),
        ]
        tiles = replace(self._all_queries, var=self._first_query, step=QUERIES)
        over_tiles = loop(Kind.SEQUENTIAL, tiles, *self._for_each_tile, *start, over_keys, *finish)
        return loop(Kind.SEQUENTIAL, self._heads, *self._for_each_head, over_tiles)

    def _step(self, sums: Matrix, peak: Read, total: Read) -> list[Instruction]:
        """Takes one tile of keys into the running maximum, the sum of weights and the weighted sums."""
        score, key, feature = self._attend.body, self._keys.var, self._feature
        copies, staged = staged_tiles(self._loads_along_keys(), self._keys, self._queries, _KEYS)
        work: list[Instruction] = []
        for dot in (node for node in postorder([score]) if isinstance(node, Dot)):
            products, making = self._products(dot)
            staged[dot] = self._at(products, key - self._first_key)
            work += making

        weights = self._scratch.matrix("weights", _KEYS, QUERIES)
        weight, own = self._at(weights, key - self._first_key), self._at(sums, feature)
        higher, shift, decay = (self._for_query(name) for name in ("higher", "shift", "decay"))
        finite = where(higher.eq(-math.inf), 0, higher)
        faded, power = apply("exp", peak - finite), apply("exp", weight - shift)
        values = self._operand(self._attend.value, feature).transposed.moved(0, self._first_key)
        work += [
            self._each_query(assign(higher, peak)),
            self._each_score(*replaced([Assign((weight, higher), (score, apply("maximum", higher, score)))], staged)),
            self._each_query(Assign((peak, shift, decay, total), (higher, finite, faded, total * faded))),
            self._each_score(Assign((weight, total), (power, total + power))),
            loop(Kind.PARALLEL, [*whole([feature]), self._queries], assign(own, own * decay)),
            Multiply(sums, values, weights.transposed, (feature.extent, self._lanes, self._count), adds=True),
        ]
        self._for_each_tile.append(self._cleared(weights, _KEYS))
        if (is_seen := _visibility(score)) is TRUE:
            return [*copies, *work]
        is_needed, testing = self._tile_test(is_seen)
        return [*copies, *replaced(testing, staged), If(is_needed, body=tuple(work))]

    def _products(self, dot: Dot) -> tuple[Matrix, list[Instruction]]:
        """A tile of `dot`, and what computes it."""
        (term,) = dot.over
        queries, products = (
            self._scratch.matrix(*each, QUERIES) for each in (("queries", term.extent), ("dots", _KEYS))
        )
        filling = loop(Kind.PARALLEL, [self._queries, *whole([term])], assign(self._at(queries, term), dot.body))
        self._for_each_tile += [self._cleared(queries, term.extent), filling]
        keys = self._operand(dot.key, term).moved(self._first_key, 0)
        product = Multiply(products, keys, queries.transposed, (self._count, self._lanes, term.extent), adds=True)
        return products, [self._cleared(products, self._count), product]

    def _operand(self, element: Expr, across: Var) -> Matrix:
        """The keys or the values of one head, in float32."""
        if found := in_memory(element, [self._keys.var], [across]):
            return found
        copy, filling = self._scratch.filled(element, whole([self._keys.var]), whole([across]))
        self._for_each_head.append(filling)
        return copy

    def _tile_test(self, is_seen: Expr) -> tuple[Expr, list[Instruction]]:
        """Whether a tile counts, and what finds that out. Eager multiplies a masked value by zero, which may be NaN."""
        key, feature = self._keys.var, self._feature
        zeros, seen = self._scratch.matrix("zeros", 1, feature.extent), self._for_query("seen")
        zero, any_nan, any_seen = zeros.at(0, feature), Local("nan", torch.float32), Local("any", torch.float32)
        probe = assign(zero, zero + self._attend.value * 0)
        self._for_each_head += [
            Scratch.cleared(zeros, 1, feature.extent),
            loop(Kind.SEQUENTIAL, whole([key]), loop(Kind.PARALLEL, whole([feature]), probe)),
            Fold(any_nan, "add", zero.local, feature.extent),
        ]
        return (Read(any_seen, 0) + Read(any_nan, 0)).ne(0), [
            self._each_query(assign(seen, _float(0))),
            self._each_score(assign(seen, where(is_seen, 1, seen))),
            Fold(any_seen, "add", seen.local, self._queries.stop - self._first_query),
        ]

    def _loads_along_keys(self) -> list[Load]:
        """The masks and biases in which one query's elements are neighbours."""
        loads = (load for load in loads_in([self._attend.body]) if load.mask is TRUE)
        return [
            load
            for load in loads
            if not lookups_in(load.address)
            and stride_along(load.address, self._keys.var) == 1
            and stride_along(load.address, self._queries.var) not in (None, 0, 1, -1)
        ]

    def _for_query(self, name: str) -> Read:
        return self._at(self._scratch.matrix(name, 1, QUERIES), 0)

    def _at(self, matrix: Matrix, row: Index) -> Read:
        return matrix.at(row, self._queries.var - self._first_query)

    def _cleared(self, matrix: Matrix, height: Index) -> Loop:
        return Scratch.cleared(matrix, height, QUERIES)

    def _each_query(self, *body: Instruction) -> Loop:
        return loop(Kind.PARALLEL, self._queries, *body)

    def _each_score(self, *body: Instruction) -> Loop:
        return loop(Kind.SEQUENTIAL, self._keys, self._each_query(*body))


def _float(number: float) -> Const:
    return const(number, torch.float32)


def _visibility(score: Expr) -> Expr:
    """A condition that needs no `Dot`, and without which `score` is -inf."""
    if not isinstance(score, Op):
        return TRUE
    if score.name == "cast" and score.args[0].dtype.is_floating_point:
        return _visibility(score.args[0])
    if score.name == "where" and not any(isinstance(node, Dot) for node in postorder(score.args[:1])):
        condition, then, otherwise = score.args
        for is_kept, kept, masked in ((condition, then, otherwise), (~condition, otherwise, then)):
            if isinstance(masked, Const) and masked.number == -math.inf:
                return is_kept & _visibility(kept)
    return TRUE
