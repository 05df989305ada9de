"""Handing large float32 products to oneDNN, on the processors where ATen's own library leaves half the speed unused."""

from dataclasses import replace

import torch

from ..ir.arithmetic import less
from ..ir.index import hint
from ..ir.program import ONEDNN_PRODUCT, Call, Node, Program
from ..ir.values import View
from ..machine import Machines

_PRODUCTS = ("aten.mm.default", "aten.addmm.default")
_LEAST_SIDE, _LEAST_WORK = 16, 1 << 22
_LEAST_DYNAMIC_WORK = 1 << 27  # oneDNN generates code for each new shape, in about a millisecond.
_LEAST_COLUMNS_PER_COPY = 128  # oneDNN first copies a left operand that is transposed.


def choose_onednn(program: Program, machines: Machines) -> Program:
    def chosen(node: Node) -> Node:
        if isinstance(node, Call) and node.function in _PRODUCTS and _gains(node, machines):
            return replace(node, function=ONEDNN_PRODUCT, kwargs={})
        return node

    return replace(program, nodes=tuple(map(chosen, program.nodes)))


def _gains(call: Call, machines: Machines) -> bool:
    operands = [each for each in call.args if isinstance(each, View)]
    if len(operands) != len(call.args) or any(value != 1 for value in call.kwargs.values()):
        return False
    *bias, left, right = operands
    if not all(each.dtype == torch.float32 and not each.negated for each in operands):
        return False
    sides = (*left.sizes, right.sizes[1])
    is_static, work = all(isinstance(side, int) for side in sides), hint(sides[0] * sides[1] * sides[2])
    return (
        all(machines(each.value.device).prefers_onednn and each.layout.is_dense for each in operands)
        and all(each.sizes == right.sizes[1:] for each in bias)
        and all(less(0, side) and hint(side) >= _LEAST_SIDE for side in sides)
        and work >= (_LEAST_WORK if is_static else _LEAST_DYNAMIC_WORK)
        and (left.layout.is_contiguous or hint(right.sizes[1]) >= _LEAST_COLUMNS_PER_COPY)
    )
