"""Splitting reductions that have too few results to keep the machine busy, or that run down columns."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir.arithmetic import ceildiv, floordiv, maximum, minimum
from ..ir.expr import Load, Product, Reduce, identity, where
from ..ir.index import Index, Var, estimator
from ..ir.layout import Layout, axes, iterations, loops_of, sorted_loops
from ..ir.program import Node, Program
from ..ir.statements import Define, Partial
from ..ir.values import Value
from ..machine import Machine, Machines
from .loops import Chunks, all_loops, loop_order

# The rows of a run are added one after another, so a long run would lose precision.
_SHORTEST_RUN, _LONGEST_RUN = 8, 256


def split_reductions(program: Program, machines: Machines) -> Program:
    return replace(program, nodes=tuple(part for node in program.nodes for part in _split(node, machines)))


def _split(node: Node, machines: Machines) -> list[Node]:
    if not isinstance(node, Define) or not isinstance(node.body, Reduce) or isinstance(node.body, Product):
        return [node]
    machine = machines(node.result.device)
    order = loop_order(node)
    kept, over = ([var for var in order if var in loops] for loops in (node.loops, node.body.over))
    typical = estimator(iterations(order))
    results, length = typical(iterations(kept)), typical(iterations(over))
    is_unrolled = isinstance(count := iterations(kept), int) and count <= machine.short_inner_loop
    if (
        kept
        and order == over + kept
        and not is_unrolled
        and any(load.loops.issuperset((over[-1], kept[-1])) for load in node.loads)
    ):
        return _by_partials(node, node.body, kept, machine) if length >= machine.tall_column else [node]
    if results < machine.busy_rows and length >= machine.long_row:
        return _by_chunks(node, node.body, kept, over, machine)
    return [node]


def _by_partials(node: Define, reduction: Reduce, kept: list[Var], machine: Machine) -> list[Node]:
    rows = iterations(reduction.over)
    run = minimum(maximum(floordiv(rows, machine.partial_runs), _SHORTEST_RUN), _LONGEST_RUN)
    if not machine.has_threads:  # A GPU's kernel is compiled for one length of run.
        run = estimator(iterations(all_loops([node])))(run)
    value = _intermediate(node, [ceildiv(rows, run), *(var.extent for var in kept)])
    first = Partial(
        result=value,
        loops=(*reduction.over, *kept),
        over=reduction.over,
        address=value.layout.address([0, *kept]),
        body=reduction.body,
        combiner=reduction.combiner,
        run=run,
        origins=node.origins,
    )
    runs = axes(value.layout.sizes[:1], "run")
    return [first, _finish(node, reduction, value, runs, [*runs, *kept])]


def _by_chunks(node: Define, reduction: Reduce, kept: list[Var], over: list[Var], machine: Machine) -> list[Node]:
    outer, *inner = over
    width = estimator(iterations([*kept, *over]))(iterations(inner))
    cut = Chunks(outer, max(machine.chunk // max(width, 1), 1))
    chunk, within = cut.number, cut.within
    body = where(cut.exists, cut.element(reduction.body), identity(reduction.combiner, reduction.dtype))
    value = _intermediate(node, [*(var.extent for var in kept), cut.count])
    first = Define(
        result=value,
        loops=loops_of([*kept, chunk]),
        address=value.layout.address([*kept, chunk]),
        body=Reduce(reduction.combiner, sorted_loops(loops_of([within, *inner])), body),
        origins=node.origins,
    )
    return [first, _finish(node, reduction, value, [chunk], [*kept, chunk])]


def _intermediate(node: Define, sizes: list[Index]) -> Value:
    return Value(f"{node.result}.partial", node.result.dtype, node.result.device, Layout.contiguous(sizes))


def _finish(node: Define, reduction: Reduce, parts: Value, over: Sequence[Index], at: list[Index]) -> Define:
    part = Load.of(parts.whole(), at)
    body = Reduce(reduction.combiner, loops_of(over), part) if loops_of(over) else part
    return replace(node, body=body, origins=(node.origin,))
