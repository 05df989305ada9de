"""Products and flash attention for a GPU: each program multiplies blocks, on its way along the summed axes.

A summed variable runs across the left block and down the right one. So it has a twin, which takes the second part.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...ir.arithmetic import floordiv, less, mod
from ...ir.expr import HALF_TYPES, Dot, Expr, Product, Reduce, all_of, apply, const, where
from ...ir.index import FloorDiv, Index, Var, hint
from ...ir.loops import (
    PROGRAM,
    Active,
    Assign,
    Axis,
    Bind,
    Declare,
    Instruction,
    Kind,
    Local,
    MultiplyBlocks,
    Perform,
    Read,
    Schedule,
    assign,
    loop,
    replaced,
    when,
)
from ...ir.statements import Roles
from ...ir.traversal import Rewriter, postorder
from ..monoids import normalizer, rescaling
from .blocks import LEAST_SIDE, power_above, score_side
from .columns import tiles_across
from .nest import COLS, ROWS, MatrixNest, block
from .programs import row_start

_ZERO = const(0, torch.float32)
# The terms in a block. Half precision goes through shared memory, and float32 through registers, which are fewer.
_HALF_DEPTH, _FLOAT_DEPTH = 128, 32


def multiply_in_blocks(nest: MatrixNest, schedule: Schedule) -> Schedule:
    """Sums all of a kernel's products in one loop, so that they share the blocks of their small operand."""
    (term,), products = nest.kernel.reduction_axes, [node for node in nest.kernel.nodes if isinstance(node, Product)]
    totals, factors = {each: _local("sums", *nest.axes) for each in products}, nest.kernel.factors
    assert factors
    steps = _sum_of_products(term, list(zip(totals.values(), *factors)))
    stores = replaced([Perform(nest.kernel.statements)], dict(totals.items()))
    return _in_programs(nest, schedule, *(Declare(each.local, _ZERO) for each in totals.values()), *steps, *stores)


def attend_in_blocks(nest: MatrixNest, schedule: Schedule) -> Schedule:
    """Takes one block of keys after another into the result, under an online softmax if the form has one."""
    (statement,) = nest.kernel.statements
    attend, _, query, key, feature = Roles.of(statement)
    first, width = Var("key_start", key.extent), score_side(nest)
    dots = {dot: _local("dots", query, key) for dot in postorder([attend.body]) if isinstance(dot, Dot)}
    step: list[Instruction] = []
    for dot, total in dots.items():
        step += [Declare(total.local, _ZERO), *_sum_of_products(dot.over[0], [(total, dot.body, dot.key)])]
    score = Rewriter(replace=dict(dots.items())).expr(attend.body)
    sums = _local("sums", *nest.axes)
    state, result = {sums: _ZERO if feature else attend.neutral}, sums.to(torch.float32)
    masked = where(Active(key), score, attend.neutral)
    if attend.value is None:
        assert attend.form in ("add", "maximum")
        step.append(assign(sums, apply(attend.form, sums, Reduce(attend.form, (key,), masked))))
    elif attend.form == "add":
        step += _product(key, first, width, sums, score, attend.value)
    else:
        peak, total, weights = _local("peak", query), _local("total", query), _local("weights", query, key)
        higher = apply("maximum", peak, Reduce("maximum", (key,), masked))
        shift, decay = rescaling(peak, higher)
        power = apply("exp", masked - shift)
        grown = total * decay + Reduce("add", (key,), power)
        step.append(Assign((peak, total, sums, weights), (higher, grown, sums * decay, power)))
        # Eager rounds the weights to the values' type too.
        rounded = weights.to(_common_type(attend.value)).to(torch.float32)
        step += _product(key, first, width, sums, rounded, attend.value)
        state, result = state | {peak: attend.neutral, total: _ZERO}, sums * normalizer(attend.form, total)
    is_needed = Rewriter({query: row_start(nest), key: first}).expr(attend.is_needed)
    needed = when(is_needed, block(key, first, key.extent, width, 1, *step))
    keys = loop(Kind.SEQUENTIAL, Axis(first, 0, key.extent, width), *needed)
    declarations = (Declare(each.local, initial) for each, initial in state.items())
    return _in_programs(nest, schedule, *declarations, keys, Perform((replace(statement, body=result),)))


def _in_programs(nest: MatrixNest, schedule: Schedule, *body: Instruction) -> Schedule:
    """Gives each program a tile of one matrix. Neighbouring programs share the rows, and then the matrix."""
    across, down = tiles_across(nest), FloorDiv(nest.length(nest.row) + ROWS - 1, ROWS)
    number = floordiv(PROGRAM, across)
    if nest.column:
        body = (nest.block(nest.column, mod(PROGRAM, across) * COLS, *body),)
    places = Bind(nest.batch, floordiv(number, down)), Bind(row_start(nest), mod(number, down) * ROWS)
    return replace(schedule, body=(*places, nest.block(nest.row, row_start(nest), *body)))


def _sum_of_products(term: Var, products: Sequence[tuple[Read, Expr, Expr]]) -> list[Instruction]:
    """Adds to each total the sum over `term` of its two factors."""
    widest = _HALF_DEPTH if all(_common_type(*factors) in HALF_TYPES for _, *factors in products) else _FLOAT_DEPTH
    width = max(min(power_above(hint(term.extent)), widest), LEAST_SIDE)
    start = 0 if less(term.extent, width + 1) else Var(f"{term}_start", term.extent)
    steps = (step for total, left, right in products for step in _product(term, start, width, total, left, right))
    across = block(term, start, term.extent, width, 1, *steps)
    return [loop(Kind.SEQUENTIAL, Axis(start, 0, term.extent, width), across) if isinstance(start, Var) else across]


def _product(term: Var, start: Index, width: int, total: Read, left: Expr, right: Expr) -> list[Instruction]:
    """Inside the block of `term`, adds that block's products to `total`."""
    (row, column), twin, dtype = total.local.axes, Var(f"{term}_down", term.extent), _common_type(left, right)

    def operand(name: str, element: Expr, *axes: Var) -> Assign:
        masked = where(all_of(map(Active, axes)), element.to(dtype), 0)
        return assign(Read(Local(name, dtype, axes), 0), masked)

    ours, theirs = operand("left", left, row, term), operand("right", Rewriter({term: twin}).expr(right), twin, column)
    product = MultiplyBlocks(total.local, *ours.assigned(), *theirs.assigned())
    return [ours, block(twin, start, term.extent, width, 0, theirs, product)]


def _common_type(*elements: Expr) -> torch.dtype:
    """A half-precision type that holds all these float32 elements exactly, or else float32."""
    fits = (half for half in HALF_TYPES if all(each.to(half).to(torch.float32) is each for each in elements))
    return next(fits, torch.float32)


def _local(name: str, *axes: Var) -> Read:
    return Read(Local(name, torch.float32, axes), 0)
