"""Schedules for a GPU: blocks of rows and columns for its programs.

`nest` folds a kernel's axes onto those two, `blocks` sizes a block for a call, and `strategy` says which
rewrites suit those sizes. Block sizes are symbols in a schedule, so that one serves many of them.
"""

from functools import partial

from ...ir.loops import Schedule
from ..hoisting import hoist_invariants
from ..monoids import spell_out_monoids
from ..online_softmax import online_softmax
from ..plain import plain_loops
from ..rewriting import Rewrite, Trace, apply_rewrites
from .columns import loop_over_blocks, persist_columns
from .matrices import attend_in_blocks, multiply_in_blocks
from .memory import hint_evictions, issue_loads_early, read_ahead, replicate_loads, synchronize_stores
from .nest import MatrixNest, Nest
from .programs import accumulate_partials, split_programs, unmask_full_blocks
from .strategy import Strategy


def schedule_for_gpu(nest: Nest, strategy: Strategy, trace: Trace | None = None) -> Schedule:
    rewrites: list[Rewrite] = []
    if isinstance(nest, MatrixNest):
        multiply = attend_in_blocks if nest.kernel.statements[0].attends else multiply_in_blocks
        rewrites = [partial(multiply, nest), partial(synchronize_stores, nest), hoist_invariants]
        return apply_rewrites(plain_loops(nest.kernel), rewrites, trace)
    if not strategy.is_persistent:
        is_long = strategy is Strategy.LONG
        rewrites += [] if is_long else [online_softmax]  # Its sum cannot be compensated.
        rewrites += [partial(loop_over_blocks, nest, is_long), partial(hint_evictions, nest)]
    elif nest.column:
        rewrites += [partial(persist_columns, nest), issue_loads_early]
    rewrites += [partial(synchronize_stores, nest), partial(split_programs, nest)]
    rewrites += [partial(accumulate_partials, nest, strategy.is_persistent)] if nest.run else []
    rewrites += [partial(read_ahead, nest)] if strategy is Strategy.READ_AHEAD else []
    rewrites += [partial(unmask_full_blocks, nest)] if strategy is Strategy.RAGGED else []
    rewrites += [hoist_invariants, spell_out_monoids, partial(replicate_loads, nest)]
    return apply_rewrites(plain_loops(nest.kernel), rewrites, trace)
