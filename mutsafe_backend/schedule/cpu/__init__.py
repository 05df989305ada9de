"""Schedules for a CPU: tasks for its threads, and a vector loop at the centre of each nest."""

from functools import partial

from ...ir.index import hint
from ...ir.kernel import Kernel
from ...ir.layout import iterations
from ...ir.loops import Schedule
from ...ir.statements import Roles
from ..hoisting import hoist_invariants
from ..monoids import spell_out_monoids
from ..online_softmax import online_softmax
from ..plain import plain_loops, with_forward_scans
from ..rewriting import Rewrite, Trace, apply_rewrites
from .across_rows import suits_lanes, unroll_and_jam, vectorize_across_rows
from .along_rows import LONGEST_KEPT_ROW, distribute_scans, fold_in_blocks, keep_rows
from .attention import QUERIES, attend_in_tiles
from .flattening import flatten_rows, spread_operands
from .histograms import stage_terms
from .interleaving import deinterleave
from .peeling import peel_borders
from .products import contraction_of, multiply_in_tiles, sink_rows
from .rings import delay_stores
from .sums import widen_sums
from .tasks import GRAIN, name_length, partition_scatter, split_runs, split_tasks
from .transposes import HEIGHT, interchange, stage_transposes, transposed_loads
from .vectors import vectorize


def schedule_for_cpu(kernel: Kernel, trace: Trace | None = None) -> Schedule:
    kernel = with_forward_scans(kernel)
    peeling = [] if kernel.statements[0].attends else [peel_borders]  # Attention's loops are too short to cut.
    last = [vectorize, hoist_invariants, *peeling, unroll_and_jam, deinterleave, spell_out_monoids]
    return apply_rewrites(plain_loops(kernel), [*_strategy(kernel), *last], trace)


def _strategy(kernel: Kernel) -> list[Rewrite]:
    if kernel.statements[0].scatters:
        return [partition_scatter]
    if kernel.statements[0].attends:
        roles = Roles.of(kernel.statements[0])
        sinking = [partial(interchange, roles.query)] if roles.feature else []
        return [*sinking, partial(split_tasks, QUERIES), attend_in_tiles]
    if kernel.delayed:
        return [delay_stores]
    if any(each.is_histogram for each in kernel.partials):
        return [split_runs, stage_terms]
    if axes := contraction_of(kernel):
        return [partial(sink_rows, axes), partial(split_tasks, axes.grain), partial(multiply_in_tiles, axes)]
    if operands := spread_operands(kernel):
        return [partial(split_tasks, 1), partial(flatten_rows, operands)]
    if transposed := transposed_loads(kernel):
        down, loads = transposed
        return [partial(interchange, down), partial(split_tasks, HEIGHT), partial(stage_transposes, down, loads)]
    if not kernel.reduction_axes:
        return [name_length, partial(split_tasks, GRAIN)]
    if suits_lanes(kernel):
        return [widen_sums, partial(split_tasks, GRAIN), vectorize_across_rows]
    # A row that stays in the cache is best read once for each level. One that does not is best read less often.
    reuse = keep_rows if hint(iterations(kernel.reduction_axes)) <= LONGEST_KEPT_ROW else online_softmax
    tasks = split_runs if kernel.partials else partial(split_tasks, 1)
    return [reuse, widen_sums, tasks, distribute_scans, fold_in_blocks]
