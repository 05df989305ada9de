"""Flash attention for a CPU: a tile of queries meets one tile of keys after another, under an online softmax.

Every scratch matrix has the queries along its rows. So they are the lanes of each vector, the softmax combines
nothing across lanes, and the micro-kernel reads keys and values where they lie.
"""

from dataclasses import replace

import torch

from ...ir.arithmetic import ceildiv
from ...ir.expr import SCORE_TILE, TRUE, Dot, Expr, Load, apply, const
from ...ir.index import Index, Var, stride_along
from ...ir.loops import (
    Assign,
    Axis,
    Instruction,
    Kind,
    Loop,
    Matrix,
    Multiply,
    Perform,
    Read,
    Schedule,
    assign,
    loop,
    when,
    whole,
)
from ...ir.statements import Roles, Statement
from ...ir.traversal import Rewriter, loads_in, lookups_in, postorder
from ..monoids import normalizer, rescaling
from ..rewriting import each_loop, strip_mined
from .matrices import Scratch, in_memory
from .transposes import staged_tiles
from .vectors import LANES

QUERIES, _KEYS = SCORE_TILE, SCORE_TILE


def attend_in_tiles(schedule: Schedule) -> Schedule:
    (statement,) = schedule.kernel.statements
    scratch, query = Scratch(), Roles.of(statement).query
    schedule = each_loop(schedule, lambda nest: [_Tiles(statement, nest, scratch).loops()], over=query)
    return replace(schedule, body=(*scratch.declarations, *schedule.body))


class _Tiles:
    """The instructions that take the place of the loops down to that over the queries."""

    def __init__(self, statement: Statement, nest: Loop, scratch: Scratch) -> None:
        self._statement, self._scratch = statement, scratch
        self._attend, _, _, key, feature = Roles.of(statement)
        self._features = whole([feature] if feature else [])
        *self._heads, all_queries = nest.axes
        self._query_tiles, self._queries = strip_mined(all_queries, "queries", QUERIES)
        self._key_tiles, self._keys = strip_mined(Axis(key, 0, key.extent), "keys", _KEYS)
        self._first_query, self._first_key = self._queries.start, self._keys.start
        # The micro-kernel works on whole vectors. The lanes beyond the last query are never read.
        self._lanes = ceildiv(self._queries.stop - self._first_query, LANES) * LANES
        self._count = self._keys.stop - self._first_key
        self._for_each_head: list[Instruction] = []
        self._for_each_tile: list[Instruction] = []
        self._at_the_end: list[Instruction] = []

    def loops(self) -> Loop:
        copies, staged = staged_tiles(self._loads_along_keys(), self._keys, self._queries, _KEYS)
        work: list[Instruction] = [*copies]
        for dot in (node for node in postorder([self._attend.body]) if isinstance(node, Dot)):
            products, making = self._products(dot)
            staged[dot] = self._at(products, self._keys.var - self._first_key)
            work += making
        score, value = Rewriter(replace=staged).expr(self._attend.body), self._attend.value
        result, step = self._reduction(score) if value is None else self._weighted_sums(score, value)
        corner = {self._queries.var: self._first_query, self._keys.var: self._first_key}
        needed = when(Rewriter(corner).expr(self._attend.is_needed), *work, *step)
        over_keys = loop(Kind.SEQUENTIAL, self._key_tiles, *needed)
        store = loop(Kind.PARALLEL, [self._queries, *self._features], Perform((replace(self._statement, body=result),)))
        over_tiles = loop(Kind.SEQUENTIAL, self._query_tiles, *self._for_each_tile, over_keys, *self._at_the_end, store)
        return loop(Kind.SEQUENTIAL, self._heads, *self._for_each_head, over_tiles)

    def _reduction(self, score: Expr) -> tuple[Expr, list[Instruction]]:
        """The result, and what takes one tile of keys into it."""
        total, form = self._state("total", self._attend.neutral), self._attend.form
        return total, [self._each_score(assign(total, apply(form, total, score)))]

    def _weighted_sums(self, score: Expr, value: Expr) -> tuple[Expr, list[Instruction]]:
        ((feature, height),) = ((axis.var, axis.stop) for axis in self._features)
        sums, weights = self._scratch.matrix("sums", height, QUERIES), self._scratch.matrix("weights", _KEYS, QUERIES)
        self._for_each_tile += [self._cleared(sums, height), self._cleared(weights, _KEYS)]
        weight, own = self._at(weights, self._keys.var - self._first_key), self._at(sums, feature)
        values = self._operand(value, feature).transposed.moved(0, self._first_key)
        product = Multiply(sums, values, weights.transposed, (height, self._lanes, self._count), adds=True)
        if self._attend.form == "add":
            return own, [self._each_score(assign(weight, score)), product]
        peak, total = self._state("peak", self._attend.neutral), self._state("total", const(0, torch.float32))
        higher, shift, decay = (self._for_query(name) for name in ("higher", "shift", "decay"))
        (finite, faded), power = rescaling(peak, higher), apply("exp", weight - shift)
        self._at_the_end.append(self._each_query(assign(total, normalizer(self._attend.form, total))))
        return own * total, [
            self._each_query(assign(higher, peak)),
            self._each_score(Assign((weight, higher), (score, apply("maximum", higher, score)))),
            self._each_query(Assign((peak, shift, decay, total), (higher, finite, faded, total * faded))),
            self._each_score(Assign((weight, total), (power, total + power))),
            loop(Kind.PARALLEL, [*self._features, self._queries], assign(own, own * decay)),
            product,
        ]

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

    def _state(self, name: str, initial: Expr) -> Read:
        state = self._for_query(name)
        self._for_each_tile.append(self._each_query(assign(state, initial)))
        return state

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
