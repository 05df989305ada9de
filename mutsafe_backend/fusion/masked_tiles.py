"""The pass that finds out, in small kernels ahead of an attention, which tiles of its scores a mask leaves to compute.

A tile can be skipped if a condition is false throughout it, and every score is then neutral. Eager still multiplies
such a key's value by zero, so that must be finite too. Each of these tests is stored along only the loops that it
varies with. So a causal mask is looked through once, for all heads and layers.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..ir.arithmetic import ceildiv, floordiv
from ..ir.expr import FALSE, SCORE_TILE, TRUE, Attend, Const, Dot, Expr, Op, Reduce, all_of, below
from ..ir.index import Index, Var, hint
from ..ir.layout import sorted_loops
from ..ir.program import Node, Program
from ..ir.statements import Define, Roles
from ..ir.traversal import Rewriter, guarded, postorder
from ..machine import Machines
from .loops import set_aside

_Tests = dict[tuple[Expr, torch.device], Define]


def skip_masked_tiles(program: Program, machines: Machines) -> Program:
    nodes: list[Node] = []
    tests: _Tests = {}
    for node in program.nodes:
        if isinstance(node, Define) and node.attends:
            known = len(tests)
            node = _with_tests(node, tests)
            nodes += list(tests.values())[known:]
        nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def _with_tests(statement: Define, tests: _Tests) -> Define:
    roles = Roles.of(statement)
    attend, masks = roles.attend, list(_masks(roles))
    if not masks or max(hint(roles.query.extent), hint(roles.key.extent)) <= SCORE_TILE:
        return statement

    def anywhere(condition: Expr) -> Expr:
        return condition if isinstance(condition, Const) else _anywhere_in_tile(condition, statement, tests)

    is_needed = all_of(anywhere(is_seen) | anywhere(hidden.ne(attend.neutral)) for is_seen, hidden in masks)
    if attend.value is not None:
        is_needed |= anywhere((attend.value * 0).ne(0))
    return replace(statement, body=Attend(attend.form, attend.over, attend.body, attend.value, is_needed))


def _masks(roles: Roles) -> Iterator[tuple[Expr, Expr]]:
    """Each condition without which the score needs no `Dot`, and what the score then is."""
    score = roles.attend.body
    tested = dict.fromkeys(node.args[0] for node in postorder([score]) if isinstance(node, Op) and node.name == "where")
    for condition in (each for each in tested if roles.key in each.loops and not _has_dot(each)):
        for is_seen, otherwise in ((condition, FALSE), (~condition, TRUE)):
            hidden = Rewriter(replace={condition: otherwise}).expr(score)
            is_hopeless = isinstance(hidden, Const) and hidden.number != roles.attend.neutral.number
            if not _has_dot(hidden) and not is_hopeless and not hidden.loops >= {roles.query, roles.key}:
                yield is_seen, hidden


def _has_dot(expr: Expr) -> bool:
    return any(isinstance(node, Dot) for node in postorder([expr]))


def _anywhere_in_tile(condition: Expr, statement: Define, tests: _Tests) -> Expr:
    """Whether `condition` holds for any query and key of this one's tile, and for any feature."""
    roles = Roles.of(statement)
    split: dict[Var, Index] = {}
    numbers: dict[Var, Index] = {}
    over = [roles.feature] if roles.feature and roles.feature in condition.loops else []
    for var in (each for each in (roles.query, roles.key) if each in condition.loops):
        number, place = Var(f"{var}_tile", ceildiv(var.extent, SCORE_TILE)), Var(f"{var}_place", SCORE_TILE)
        split[var], numbers[number] = number * SCORE_TILE + place, floordiv(var, SCORE_TILE)
        over.append(place)
    if not over:
        return condition
    exists = all_of(below(index, var.extent) for var, index in split.items())
    holds = guarded(Rewriter(split).expr(condition), exists) & exists
    key = Reduce("maximum", sorted_loops(over), holds.to(torch.int32)), statement.result.device
    if key not in tests:
        tests[key] = set_aside(key[0], statement, f"{statement.result}.tiles{len(tests)}", key[1])
    return Rewriter(numbers).expr(tests[key].element).ne(0)
