"""The negative log-likelihood, which with `log_softmax` makes cross-entropy."""

from collections.abc import Sequence

import torch

from ...ir.expr import Expr, const, position, where
from ...ir.index import Index
from ...ir.layout import axes, loops_of
from ...ir.values import View
from ..builder import Builder, arithmetic_type, counting_type, replaced
from ..table import aten, require, rule

_NONE, _MEAN = 0, 1


def _labelled(
    b: Builder, scores: View, targets: View, weights: View | None, ignored: Index, at: Sequence[Index]
) -> tuple[Index, Expr, Expr]:
    """The class of the sample at `at`, whether that sample counts, and its weight."""
    class_dim = min(1, scores.ndim - 1)
    require(targets.dtype == torch.int64 and targets.sizes == replaced(scores.sizes, class_dim))
    require(weights is None or (weights.dtype == scores.dtype and weights.sizes == (scores.sizes[class_dim],)))
    target, dtype = b.load(targets, at), arithmetic_type(scores.dtype)
    counts = target.ne(position(ignored))
    label = b.lookup(where(counts, target, 0), scores.sizes[class_dim], IndexError)
    return label, counts, b.load(weights, [label], dtype) if weights else const(1, dtype)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(
    b: Builder, scores: View, targets: View, weights: View | None, reduction: int, ignored: Index
) -> tuple[Expr, Expr]:
    at = axes(targets.sizes)
    require(at or b.device.type == "cpu")  # CUDA's kernel for one sample has its own answer for an ignored one.
    label, counts, weight = _labelled(b, scores, targets, weights, ignored, at)
    weighted = -b.widened(scores, (*at[:1], label, *at[1:])) * weight
    loss = where(counts, weighted.rounded(scores.dtype) if weights else weighted, 0)
    if reduction == _NONE and at:
        return loss, const(0, loss.dtype)
    total, total_weight = (b.sum(term, (), loops_of(at)) for term in (loss, where(counts, weight, 0)))
    return total / total_weight if reduction == _MEAN else total, total_weight


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_loss_backward(
    b: Builder,
    grad: View,
    scores: View,
    targets: View,
    weights: View | None,
    reduction: int,
    ignored: Index,
    total_weight: View,
) -> Expr:
    at = axes(b.out.sizes)
    class_dim = min(1, len(at) - 1)
    sample = replaced(at, class_dim)
    _, counts, weight = _labelled(b, scores, targets, weights, ignored, sample)
    g = b.widened(grad, sample if reduction == _NONE and sample else [0] * grad.ndim)
    if reduction == _MEAN:
        g = (g / b.widened(total_weight, [0] * total_weight.ndim)).rounded(grad.dtype)
    narrow = counting_type(scores.sizes[class_dim])  # The check has bounded the target.
    is_target = position(at[class_dim]).to(narrow).eq(b.load(targets, sample, narrow))
    return where(is_target, where(counts, -g * weight, 0), 0)
