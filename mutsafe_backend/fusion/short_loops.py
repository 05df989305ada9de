"""Writing out short loops, such as those over a vector's coordinates, so that a long one can be vectorised.

A short reduction becomes a chain of operations. A short loop of a store becomes a `Component`: its body is then a
`Switch` among the iterations, and a kernel computes them all in one iteration of its axes.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..ir.arithmetic import exact_quotient
from ..ir.expr import Negative, Product, Reduce, all_of, apply, identity, switch
from ..ir.index import Component, Index, Var, hint, stride_along, variables
from ..ir.layout import Layout, iterations
from ..ir.program import Node, Program
from ..ir.statements import Check, Define, Partial, Statement, Update
from ..ir.traversal import Rewriter
from ..machine import Machine, Machines
from .loops import address_order, all_loops, indices_in, loop_order

_LEAST_ROWS = 16  # With fewer iterations left, there is nothing to vectorise instead.
_MOST_INSTANCES, _MOST_NODES = 81, 2000


def is_short(extent: Index) -> bool:
    """Whether a loop may be written out: as long as a lattice's velocities at most, and not several whole vectors."""
    return isinstance(extent, int) and 0 < extent <= (27 if extent % 8 else 8)


def is_long(extent: Index) -> bool:
    return not isinstance(extent, int) or extent >= _LEAST_ROWS


def unroll_reductions(program: Program, machines: Machines) -> Program:
    return replace(program, nodes=tuple(map(_as_chain, program.nodes)))


def _as_chain(node: Node) -> Node:
    if not isinstance(node, Define) or not isinstance(reduction := node.body, Reduce) or isinstance(reduction, Product):
        return node
    count = iterations(reduction.over)
    if not (is_short(count) and is_long(iterations(node.loops)) and hint(count) * len(node.nodes) <= _MOST_NODES):
        return node
    points = itertools.product(*(range(hint(var.extent)) for var in reduction.over))
    terms = [Rewriter(dict(zip(reduction.over, point))).expr(reduction.body) for point in points]
    if reduction.combiner == "add":  # A sum starts from 0.0, so that of negative zeros is positive.
        terms.insert(0, identity("add", reduction.dtype))
    return replace(node, body=functools.reduce(functools.partial(apply, reduction.combiner), terms))


def obvious_components(statement: Statement, machine: Machine) -> dict[Var, Index]:
    """The loops that are better written out whatever the statement fuses with.

    Those are the innermost ones, if they are very short or not simply stepped through, and that of a `stack`.
    """
    short = [var for var in statement.axes if is_short(var.extent)]
    if not short:
        return {}
    tests = [node.index for node in statement.nodes if isinstance(node, Negative)]
    indices = indices_in([statement])

    def suits_the_inside(var: Var) -> bool:
        is_irregular = any(var in variables(test) for test in tests)
        is_irregular |= any(stride_along(index, var) is None for index in indices)
        return var in short and (hint(var.extent) <= machine.short_inner_loop or is_irregular)

    inner = list(itertools.takewhile(suits_the_inside, loop_order(statement)[::-1]))
    stacked = [var for var in short if sum(variables(test) == [var] for test in tests) >= hint(var.extent) - 1]
    return as_components((*inner, *stacked))


def as_components(loops: Iterable[Var]) -> dict[Var, Index]:
    return {var: Component(f"{var}u", var.extent) for var in loops}


def components_between(address: Index, other: Index, instances: int) -> dict[Var, Index]:
    """Splits off the parts of the axes of `address` that `other`, in the same value, does not step through.

    So `i < 3n` becomes `3 * i + c` beside an `other` that has a stride of 3. Each part is short, or has
    as many iterations as `other` has `instances` already.
    """
    strides = [(stride_along(other, var) or 0, var.extent) for var in (address_order(other) or [])[::-1]]
    starts: list[Index] = [1, *(stride * extent for stride, extent in strides)]
    ends: list[Index | None] = [*(stride for stride, _ in strides), None]
    substitution: dict[Var, Index] = {}
    for var in address_order(address) or ():
        stride = stride_along(address, var) or 0
        gaps = (_gap(stride, stride * var.extent, start, end) for start, end in zip(starts, ends))
        cuts = [gap for gap in gaps if gap and (is_short(gap[1]) or gap[1] == instances)]
        if cuts and (index := _split(var, cuts)) is not None:
            substitution[var] = index
    return substitution


def _gap(low: Index, high: Index, start: Index, end: Index | None) -> tuple[Index, Index] | None:
    """Where the strides from `low` to `high` meet those from `start` to `end`: a step, in `low`s, and a count."""
    first = start if exact_quotient(start, low) else low if exact_quotient(low, start) else None
    last = high if end is None or exact_quotient(end, high) else end if exact_quotient(high, end) else None
    count = first and last and exact_quotient(last, first)
    step = first and exact_quotient(first, low)
    return (step, count) if step and hint(step) > 0 and count and count != 1 else None


def _split(var: Var, cuts: Sequence[tuple[Index, Index]]) -> Index | None:
    index: Index = 0
    reach: Index = 1
    for number, (step, count) in enumerate([*cuts, (var.extent, 1)]):
        if not (between := exact_quotient(step, reach)):
            return None
        index += 0 if between == 1 else reach * Var(f"{var}_{number}", between)
        index += 0 if count == 1 else step * Component(f"{var}u{number}", count)
        reach = step * count
    return index


def unrolled(statements: Sequence[Statement], substitution: Mapping[Var, Index]) -> list[Statement] | None:
    """The statements with components in place of parts of their loops. None if they cannot or should not have those."""
    rewriter = Rewriter(substitution)
    axes = [var for var in rewriter.loops(all_loops(statements)) if not isinstance(var, Component)]
    if not is_long(iterations(axes)) or not substitution.keys().isdisjoint(_ordered_loops(statements)):
        return None
    is_product = any(isinstance(node, Product) for statement in statements for node in statement.nodes)
    if is_product and any(isinstance(new, Component) for new in substitution.values()):  # It tiles a few rows itself.
        return None
    rolled = [statement.rewritten(rewriter) for statement in statements]
    nodes = {node for each in rolled for node in each.nodes}
    copies = (hint(iterations([var for var in node.loops if isinstance(var, Component)])) for node in nodes)
    if sum(copies) > _MOST_NODES or any(hint(iterations(each.components)) > _MOST_INSTANCES for each in rolled):
        return None
    return [_written_out(statement) for statement in rolled]


def _ordered_loops(statements: Sequence[Statement]) -> Iterator[Var]:
    """The loops whose iterations are not independent."""
    for statement in statements:
        yield from statement.scanned
        if statement.scatters or statement.attends or isinstance(statement, Partial):
            yield from (*statement.loops, *statement.reduced)
        yield from (var for node in statement.nodes if isinstance(node, Reduce) for var in node.over)


def _written_out(statement: Statement) -> Statement:
    """A statement in which only a `Switch` depends on components, so that each load is that of one instance."""
    instances, components = statement.instances, statement.components
    if not components:
        return statement
    if isinstance(statement, Check):
        return replace(instances[0], body=all_of(each.body for each in instances))
    number = Layout.over(components).address(components)
    result = replace(statement, body=switch(number, [each.body for each in instances]))
    if isinstance(result, Update):
        return replace(result, mask=switch(number, [each.mask for each in instances]))
    return result
