"""Dropout. ATen draws the mask, so that the random numbers are eager's, and a kernel applies it."""

from typing import Any

import torch

from ...ir.expr import Expr, where
from ...ir.layout import axes
from ...ir.values import View
from ..builder import Builder
from ..reasons import RANDOM
from ..table import aten, require, rule


@rule(aten.native_dropout, fusible=False)
def _dropout(b: Builder, x: View, chance: Any, train: bool | None) -> tuple[Expr, Expr]:
    # On a GPU, eager draws inside a fused kernel, whose numbers no other operator gives.
    require(b.device.type == "cpu" and isinstance(chance, float) and 0 < chance < 1 and train is not False, RANDOM)
    require(b.out.layout.is_dense and x.dtype.is_floating_point, RANDOM)
    # ATen draws 32-bit integers, and for any other type it would convert them in a pass of its own.
    empty, mask = b.allocate(b.temporary(torch.int32, b.out.layout)), b.temporary(torch.int32, b.out.layout)
    b.call(aten.bernoulli_.float, (mask.whole(), 1 - chance), updates={mask: empty}, ordered=True, reason=RANDOM)
    at = axes(x.sizes)
    element = b.widened(x, at)
    # Eager's `dropout` multiplies by a tensor of the input's type, made by dividing the mask.
    scale = b.load(1 / (1 - chance), (), x.dtype).to(element.dtype)
    kept = b.load(mask.whole(), at, torch.bool)
    return element * where(kept, scale, 0), kept
