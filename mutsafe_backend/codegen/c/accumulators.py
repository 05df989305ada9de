"""What both ways of reducing have in common."""

import torch

from ...ir.expr import Reduce, identity
from ...ir.kernel import Kernel
from ...ir.statements import Statement
from .operations import REGISTER_TYPE, literal


def by_level(kernel: Kernel) -> tuple[list[Statement], list[Statement]]:
    """The statements that run for each element, and those that run for each row."""
    per_row = [statement for statement in kernel.statements if set(statement.loops) <= set(kernel.rows)]
    return [statement for statement in kernel.statements if statement not in per_row], per_row


def accumulator_type(reduction: Reduce) -> str:
    is_float_sum = reduction.dtype == torch.float32 and reduction.combiner == "add"
    return "f64" if is_float_sum else REGISTER_TYPE[reduction.dtype]


def start(reduction: Reduce) -> str:
    return literal(identity(reduction.combiner, reduction.dtype))


def result(reduction: Reduce, accumulator: str) -> str:
    return f"({REGISTER_TYPE[reduction.dtype]}){accumulator}"
