"""Giving each run of a scatter's rows a private grid, so that threads can share a histogram or a sum of forces.

Scatters that accumulate into one tensor after each other become one `Partial`, which fuses with what computes their
terms. The number of runs depends on sizes alone, so the result does not depend on the number of threads.
"""

import functools
from dataclasses import replace

import torch

from ..ir.arithmetic import ceildiv
from ..ir.expr import HALF_TYPES, Expr, Load, apply, position, switch, where
from ..ir.index import Component, Lookup, Var, estimator, hint, variables
from ..ir.layout import Layout, axes, iterations, loops_of
from ..ir.program import Node, Program, readers_in
from ..ir.statements import Define, Partial, Update, origins_of
from ..ir.traversal import Rewriter, lookups_in
from ..ir.values import Value
from ..machine import Machines
from .inline import with_replaced
from .short_loops import as_components, is_short

_MOST_RUNS, _MOST_INSTANCES = 16, 32
_LEAST_TERMS = 1 << 12
_TERMS_PER_CELL = 4  # With fewer in a run, clearing and adding up its grid costs as much as the scatter.


def privatize_scatters(program: Program, machines: Machines) -> Program:
    scatters = [node for node in program.nodes if isinstance(node, Update) and _is_narrow(node)]
    scatters = [each for each in scatters if machines(each.result.device).has_threads]
    if not scatters or torch.are_deterministic_algorithms_enabled():  # Then terms are added in eager's order.
        return program
    readers, chains = readers_in(program), dict[Value, list[Update]]()
    for update in scatters:
        old = update.destination
        is_next = old in chains and readers[old] == {update} and _continues(chains[old], update)
        chains[update.result] = [*chains.pop(old), update] if is_next else [update]
    computed = program.computed
    replacements: dict[Node, list[Node]] = {}
    for chain in chains.values():
        typical = estimator(count := iterations(chain[0].loops))
        terms, cells = len(chain) * typical(count), typical(chain[0].result.layout.numel)
        runs = min(terms // (_TERMS_PER_CELL * cells), _MOST_RUNS)
        if runs and terms >= _LEAST_TERMS:
            histogram = _histogram(chain, runs=max(1 << runs.bit_length() - 1, 2))
            replacements |= {update: [] for update in chain}
            replacements[chain[-1]] = [histogram, _total(chain, histogram, chain[0].destination in computed)]
    return with_replaced(program, replacements, machines)


def _slices(update: Update) -> list[Var]:
    """The loops that run through a slice of the destination, as opposed to those that choose one."""
    return [var for var in update.loops if var in variables(update.address)]


def _is_narrow(update: Update) -> bool:
    """Whether it accumulates slices that are too short for threads to divide among them."""
    lookups, slices, value = lookups_in(update.address), _slices(update), update.result
    is_plain = value.layout.is_dense and update.body.dtype == value.dtype and value.dtype not in HALF_TYPES
    are_apart = all(lookup.source.loops.isdisjoint(slices) for lookup in lookups)
    return bool(update.combiner and lookups) and is_plain and are_apart and is_short(iterations(slices))


def _continues(chain: list[Update], update: Update) -> bool:
    first = chain[0]
    is_alike = (update.loops, _slices(update), update.combiner) == (first.loops, _slices(first), first.combiner)
    is_independent = all(load.value is not update.destination for load in update.loads)
    return is_alike and is_independent and (len(chain) + 1) * hint(iterations(_slices(first))) <= _MOST_INSTANCES


def _histogram(chain: list[Update], runs: int) -> Partial:
    first, target = chain[0], chain[-1].result
    assert first.combiner
    rows, cells = tuple(var for var in first.loops if var not in _slices(first)), target.layout.numel
    grids = Value(f"{target}.private", target.dtype, target.device, Layout.contiguous((runs, cells)))
    terms = [each for update in chain for each in update.rewritten(Rewriter(as_components(_slices(first)))).instances]
    number = Component("term", len(terms)) if len(terms) > 1 else 0
    histogram = Partial(
        result=grids,
        loops=(*rows, *loops_of([number])),
        over=rows,
        address=Lookup(switch(number, [position(each.address) for each in terms]), cells) if number else first.address,
        body=first.body,
        combiner=first.combiner,
        run=ceildiv(iterations(rows), runs),
        origins=origins_of(chain),
    )
    return replace(histogram, body=switch(number, [where(each.mask, each.body, histogram.neutral) for each in terms]))


def _total(chain: list[Update], histogram: Partial, is_computed: bool) -> Define | Update:
    """The destination combined with all grids. One that a kernel computes anyway need never be stored."""
    old, new, origins = chain[0].destination, chain[-1].result, (chain[-1].origin,)
    at = axes(new.layout.sizes)
    loops, address = loops_of(at), new.layout.address(at)
    parts: list[Expr] = [Load.of(old.whole(), at)]
    parts += [
        Load.of(histogram.result.whole(), (run, address)) for run in range(hint(histogram.result.layout.sizes[0]))
    ]
    body = functools.reduce(functools.partial(apply, histogram.combiner), parts)
    if is_computed:
        return Define(result=new, loops=loops, address=address, body=body, origins=origins)
    return Update(result=new, destination=old, loops=loops, address=address, body=body, origins=origins)
