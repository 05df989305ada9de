"""Attention with a few queries, as in decoding: two products that stream the keys and the values, and a softmax."""

import math
from typing import Any

import torch

from ...ir.arithmetic import exact_quotient, floordiv, less
from ...ir.expr import Expr, apply, position, where
from ...ir.index import Var
from ...ir.layout import axes, loops_of
from ...ir.values import View
from ..builder import Builder
from ..table import aten, require, rule
from .matmul import PRODUCT_TYPES, product

_FEW_QUERIES = 4


@rule(aten._scaled_dot_product_flash_attention_for_cpu, fusible=False)
def _attention(
    b: Builder, query: View, key: View, value: View, dropout: float, is_causal: bool, *, attn_mask: Any, scale: Any
) -> tuple[Expr, Expr]:
    require(query.ndim == key.ndim == value.ndim == 4)
    require(query.dtype in PRODUCT_TYPES and query.dtype == key.dtype == value.dtype)
    batches, heads, queries, depth = query.sizes
    require(less(queries, _FEW_QUERIES + 1), f"only attention with up to {_FEW_QUERIES} queries is generated")
    # Under `is_causal` eager skips whole blocks of values, so which NaNs it sees depends on its block size.
    require(dropout == 0 and not is_causal, "attention with dropout or `is_causal` is not generated")
    require(key.sizes == value.sizes and key.sizes[::3] == (batches, depth))
    require(attn_mask is None or (attn_mask.dtype in (query.dtype, torch.float32) and attn_mask.ndim in (2, 4)))
    shared = key.sizes[1]
    group_size = exact_quotient(heads, shared) if less(0, shared) else None
    require(isinstance(group_size, int) and less(1, key.sizes[2]) and less(1, depth))
    assert isinstance(group_size, int)

    *row, feature = at = axes(b.out.sizes)
    batch, group = row[0], floordiv(row[1], group_size)
    keep, column, summed = loops_of(row), Var("j", key.sizes[2]), Var("k", depth)
    dot = product(b, b.load(query, (*row, summed)), b.load(key, (batch, group, column, summed)), (*row, column), summed)
    factor = 1 / apply("sqrt", position(depth).to(torch.float64)) if scale is None else b.load(scale, (), torch.float64)
    score = dot * factor.to(torch.float32)
    if attn_mask is not None:
        score = score + b.widened(attn_mask, (*row, column))
    score = b.stored(score, (*keep, column))

    # A query that may see no key gets zeros, and zero for its logarithm.
    peak = b.reduce("maximum", score, keep, [column])
    peak = where(peak.eq(-math.inf), 0, peak)
    weight = b.stored(apply("exp", score - peak), (*keep, column))
    total = b.sum(weight, keep, [column])
    total = b.stored(where(total.eq(0), 1, total), keep)
    mixed = product(b, weight, b.load(value, (batch, group, column, feature)), at, column)
    return mixed * (1 / total), peak + apply("log", total)
