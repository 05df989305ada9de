"""Matrix products. They stay library calls, but leave the bias to the kernel that reads the result."""

from typing import Any

import torch

from ...ir.expr import Expr
from ...ir.layout import Layout, axes
from ...ir.program import Returned
from ...ir.values import View
from ..builder import Builder
from ..table import aten, require, rule


@rule(aten.addmm, fusible=False)
def _addmm(b: Builder, bias: View, left: View, right: View, *, beta: Any, alpha: Any) -> Expr:
    """Lower `addmm` as `mm` and a fused sum, since the CPU's library makes a pass of its own for the bias."""
    require(b.is_read_by_kernels and b.emitter_for(b.device) == "c" and beta == alpha == 1)
    # In half precision the library rounds only once.
    require(b.out.dtype in (torch.float32, torch.float64) and bias.dtype == left.dtype == right.dtype)
    at = axes(b.out.sizes)
    return b.load(matrix_product(b, left, right), at) + b.load(bias, at)


def matrix_product(b: Builder, left: View, right: View, bias: View | None = None) -> View:
    matrix = b.temporary(left.dtype, Layout.contiguous((left.sizes[0], right.sizes[1]))).whole()
    function, arguments = (aten.addmm.default, (bias, left, right)) if bias else (aten.mm.default, (left, right))
    b.call(function, arguments, returns=(Returned(matrix, ()),))
    return matrix
