"""When a program's loads and stores are issued, and how they use the cache."""

from dataclasses import replace

from ...ir.expr import Expr, Load, Reduce, Scan
from ...ir.index import Index
from ...ir.loops import (
    Assign,
    Barrier,
    Block,
    Instruction,
    Let,
    Local,
    Loop,
    Perform,
    Read,
    Schedule,
    replaced,
    roots_in,
    transform,
    walk,
)
from ...ir.statements import Partial, Store
from ...ir.traversal import loads_in, postorder
from ..rewriting import each_loop
from .nest import ROWS, Nest
from .programs import row_start


def issue_loads_early(schedule: Schedule) -> Schedule:
    """Moves loads ahead of reductions. Warps meet in each, so a load after one could not overlap those before it."""

    def reordered(node: Instruction) -> list[Instruction] | None:
        nodes, late = list(postorder(node.roots())), set[Expr]()
        for each in nodes:
            if isinstance(each, Reduce | Scan) or not late.isdisjoint(each.children):
                late.add(each)
        return [Let(tuple(e for e in nodes if isinstance(e, Load) and e not in late)), node] if late else None

    return replace(schedule, body=transform(schedule.body, reordered))


def synchronize_stores(nest: Nest, schedule: Schedule) -> Schedule:
    """Puts a barrier before stores, since the threads that load an element need not be the one that stores over it.

    A lone pointwise store waits for its own loads, and nothing else depends on them.
    """

    def synchronized(node: Instruction) -> list[Instruction] | None:
        statements = node.statements if isinstance(node, Perform) else ()
        stores = any(isinstance(each, Store) and not isinstance(each, Partial) for each in statements)
        return [Let(node.roots()), Barrier(), node] if stores else None

    is_lone = len(nest.kernel.statements) == 1 and (nest.tiled or not nest.column)
    return schedule if is_lone else replace(schedule, body=transform(schedule.body, synchronized))


def hint_evictions(nest: Nest, schedule: Schedule) -> Schedule:
    """Keeps in the cache what a later loop over the columns loads again."""
    passes = [set(loads_in(roots_in([node]))) for node in walk(schedule.body) if isinstance(node, Block)]
    numbers = iter(range(len(passes)))

    def hinted(node: Instruction) -> list[Block] | None:
        if not isinstance(node, Block):
            return None
        number = next(numbers)
        earlier, later = set[Load]().union(*passes[:number]), set[Load]().union(*passes[number + 1 :])
        own = [load for load in nest.streams if load in passes[number]]
        again, last = [e for e in own if e in later], [e for e in own if e in earlier and e not in later]
        return [replace(node, body=(Let(tuple(again), "evict_last"), Let(tuple(last), "evict_first"), *node.body))]

    return replace(schedule, body=transform(schedule.body, hinted))


def read_ahead(nest: Nest, schedule: Schedule) -> Schedule:
    """Prefetches the next block of a run's rows while this one is reduced."""
    loads = tuple(nest.streams)
    current, following = (tuple(Read(Local(name, e.dtype, nest.axes), 0) for e in loads) for name in ("now", "ahead"))

    def pipelined(run: Loop) -> list[Instruction]:
        (axis,), (block,) = run.axes, run.body
        assert isinstance(block, Block)

        def fetch(start: Index, into: tuple[Read, ...]) -> Block:
            return replace(block, start=start, multiple_of=0, body=(Assign(into, loads),))

        work = replaced([block], dict(zip(loads, current)))
        body = (fetch(axis.var + ROWS, following), *work, Assign(current, following))
        return [fetch(axis.start, current), replace(run, body=body)]

    return each_loop(schedule, pipelined, over=row_start(nest))


def replicate_loads(nest: Nest, schedule: Schedule) -> Schedule:
    """Makes each row load its own copy of what all rows share, which Triton would pass around in shared memory."""
    if not nest.column or nest.contiguous_rows:
        return schedule
    shared = (load for load in loads_in(roots_in(schedule.body)) if load.loops == {nest.column})
    return replace(schedule, replicated=frozenset(shared))
