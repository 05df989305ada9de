"""What both ways of reducing have in common."""

from collections.abc import Callable, Container, Sequence

import torch

from ...ir.expr import Expr, Negative, Reduce, identity, work_of
from ...ir.index import Var
from ...ir.kernel import Kernel
from ...ir.statements import Statement
from ...ir.traversal import postorder
from .body import Body
from .operations import REGISTER_TYPE, literal

GROUP = 8  # Terms of a cheap sum that are added in registers, before anything is stored.
_CHEAP_WORK = 8


def by_level(kernel: Kernel) -> tuple[list[Statement], list[Statement]]:
    """The statements that run for each element, and those that run for each row."""
    per_row = [statement for statement in kernel.statements if set(statement.loops) <= set(kernel.parallel_axes)]
    return [statement for statement in kernel.statements if statement not in per_row], per_row


def are_cheap_sums(reductions: Sequence[Reduce], known: Container[Expr]) -> bool:
    """Whether these are float sums whose terms cost little more than to store them, so that unrolling pays.

    A loop with a test of its position is cut at that position instead.
    """
    nodes = list(postorder([reduction.body for reduction in reductions], known))
    are_sums = all(each.combiner == "add" and each.dtype.is_floating_point for each in reductions)
    work = work_of(node for node in nodes if not node.loops.isdisjoint(reductions[0].over))
    return are_sums and work <= _CHEAP_WORK and not any(isinstance(node, Negative) for node in nodes)


def add_group(
    body: Body, reductions: Sequence[Reduce], var: Var, first: str, step: int, keep: Callable[[], None] = lambda: None
) -> list[str]:
    """Name the sums of a group of terms, for which `var` goes from `first` in steps. `keep` runs for each term."""
    sums = [body.name("sum") for _ in reductions]
    for reduction, name in zip(reductions, sums):
        body.line(f"{REGISTER_TYPE[reduction.dtype]} {name} = -0.0;")  # Unlike 0.0, it costs no addition.
    body.line(f"#pragma GCC unroll {GROUP}")
    with body.block(f"for (i64 member = 0; member < {GROUP}; member++)"):
        body.line(f"i64 {var} = {first} + member * {step};")
        body.evaluate(reduction.body for reduction in reductions)
        keep()
        for reduction, name in zip(reductions, sums):
            body.line(f"{name} += {body.known[reduction.body]};")
    return sums


def accumulator_type(reduction: Reduce) -> str:
    is_float_sum = reduction.dtype == torch.float32 and reduction.combiner == "add"
    return "f64" if is_float_sum else REGISTER_TYPE[reduction.dtype]


def start(reduction: Reduce) -> str:
    return literal(identity(reduction.combiner, reduction.dtype))


def result(reduction: Reduce, accumulator: str) -> str:
    return f"({REGISTER_TYPE[reduction.dtype]}){accumulator}"
