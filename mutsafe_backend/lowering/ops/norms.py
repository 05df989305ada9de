"""Softmax and the normalisation layers, forward and backward."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...ir.arithmetic import exact_quotient, floordiv
from ...ir.expr import Expr, apply, position, where
from ...ir.index import Index, Var
from ...ir.layout import axes, iterations, loops_of
from ...ir.traversal import Rewriter
from ...ir.values import View
from ...quirks import Remedy, find
from ..builder import Builder, Over, arithmetic_type, partition_loops
from ..table import aten, require, rule
from .cuda import multiply_add

Results = Sequence[Expr | Over | None]
Loops = Sequence[Var]


def _shifted(b: Builder, x: View, dim: int) -> tuple[Expr, Expr, Expr]:
    """An element less its row's maximum, the sum of their exponentials, and that maximum."""
    at = axes(b.out.sizes)
    keep, over = partition_loops(at, [dim])
    element = b.load(x, at, arithmetic_type(b.out.dtype))
    peak = b.reduce("maximum", element, keep, over)
    return element - peak, b.sum(apply("exp", element - peak), keep, over), peak


def _widens_softmax(b: Builder, x: View) -> bool:
    """Whether eager has a kernel that takes `x` and returns float32. Its fake kernel accepts more."""
    return b.device.type == "cuda" and x.dtype == torch.float16


@rule(aten._softmax)
def _softmax(b: Builder, x: View, dim: int, half_to_float: bool) -> Expr:
    require(not half_to_float or _widens_softmax(b, x))
    shifted, total, _ = _shifted(b, x, dim)
    return apply("exp", shifted) * (1 / total)


@rule(aten._safe_softmax)
def _safe_softmax(b: Builder, x: View, dim: int, dtype: Any) -> Expr:
    require(x.dtype == b.out.dtype)
    shifted, total, peak = _shifted(b, x, dim)
    return where(peak.eq(-math.inf), 0, apply("exp", shifted) * (1 / total))


@rule(aten._log_softmax)
def _log_softmax(b: Builder, x: View, dim: int, half_to_float: bool) -> Expr:
    require(not half_to_float or _widens_softmax(b, x))
    shifted, total, _ = _shifted(b, x, dim)
    # The CPU's kernel for rows keeps the sum and its logarithm in the result's type.
    kept_as = b.out.dtype if b.device.type == "cpu" and dim in (-1, len(b.out.sizes) - 1) else total.dtype
    return shifted - apply("log", total.rounded(kept_as)).rounded(kept_as)


@rule(aten._softmax_backward_data)
def _softmax_backward(b: Builder, grad: View, output: View, dim: int, input_dtype: Any) -> Expr:
    at = axes(b.out.sizes)
    g, y = b.widened(grad, at), b.widened(output, at)
    loops = partition_loops(at, [dim])
    if b.device.type != "cuda":
        return y * (g - b.sum(g * y, *loops))
    product = (g * y).rounded(grad.dtype)  # CUDA's kernel is given it as a tensor.
    return multiply_add(b, -y, b.sum(product, *loops), product)


@rule(aten._log_softmax_backward_data)
def _log_softmax_backward(b: Builder, grad: View, output: View, dim: int, input_dtype: Any) -> Expr:
    at = axes(b.out.sizes)
    g, y = b.widened(grad, at), b.widened(output, at)
    return g - apply("exp", y) * b.sum(g, *partition_loops(at, [dim]))


def _count(over: Loops, like: Expr) -> Expr:
    return position(iterations(over)).to(like.dtype)


def _inverse_deviation(variance: Expr, eps: Expr) -> Expr:
    return 1 / apply("sqrt", variance + eps.to(variance.dtype))


def _statistics(b: Builder, element: Expr, keep: Loops, over: Loops, eps: Expr) -> tuple[Expr, Expr]:
    """The mean and the inverse standard deviation."""
    mean, squares = b.moments(element, keep, over)
    return mean, _inverse_deviation(squares / _count(over, squares), eps)


def _affine(b: Builder, y: Expr, weight: View | None, bias: View | None, at: Sequence[Index]) -> Expr:
    y = y * b.load(weight, at, y.dtype) if weight else y
    return y + b.load(bias, at, y.dtype) if bias else y


def _require_parameters(weight: View | None, bias: View | None, *dtypes: torch.dtype) -> None:
    """Decline a norm whose parameters have other types than these. Eager raises then, and its fake kernel does not."""
    require(all(parameter.dtype in dtypes for parameter in (weight, bias) if parameter))


def _input_gradient(b: Builder, g: Expr, normalized: Expr, scale: Expr, keep: Loops, over: Loops) -> Expr:
    return (g - b.mean(g, keep, over) - normalized * b.mean(g * normalized, keep, over)) * scale


def _parameter_gradients(b: Builder, g: Expr, normalized: Expr, keep: Loops, over: Loops) -> list[Over]:
    return [Over(keep, b.sum(g * normalized, keep, over)), Over(keep, b.sum(g, keep, over))]


@rule(aten.native_layer_norm)
def _layer_norm(b: Builder, x: View, shape: list[Index], weight: View | None, bias: View | None, eps: Any) -> Results:
    at = axes(x.sizes)
    element = b.widened(x, at)
    mean, rstd = _statistics(b, element, *partition_loops(at, range(-len(shape), 0)), b.load(eps, (), element.dtype))
    return _affine(b, (element - mean) * rstd, weight, bias, at), mean, rstd


@rule(aten.native_layer_norm_backward)
def _layer_norm_backward(
    b: Builder, grad: View, x: View, shape: list[Index], mean: View, rstd: View, weight: View | None, *unused: Any
) -> Results:
    at = axes(x.sizes)
    rows, features = partition_loops(at, range(-len(shape), 0))
    g = b.widened(grad, at)
    scale = b.load(rstd, at, g.dtype)
    normalized = (b.widened(x, at) - b.load(mean, at, g.dtype)) * scale
    dx = _input_gradient(b, _affine(b, g, weight, None, at), normalized, scale, rows, features)
    return dx, *_parameter_gradients(b, g, normalized, features, rows)


def _channels(x: View) -> tuple[tuple[Index, ...], tuple[Var, ...], tuple[Var, ...]]:
    """The coordinates of `x`, the loop over its channels, and the other loops."""
    at = axes(x.sizes)
    others, channel = partition_loops(at, [1])
    return at, channel, others


def _widens_moments(b: Builder, x: View) -> bool:
    """Whether eager's batch norm accumulates in float64, as the CPU does unless contiguous or channels-last."""
    is_channels_last = x.ndim in (4, 5) and x.layout.is_channels_last
    is_dense = is_channels_last or x.layout.is_contiguous
    return b.device.type == "cpu" and x.dtype == torch.float32 and not is_dense


def _rounds_squares(b: Builder, x: View) -> bool:
    """Whether eager's batch norm keeps the sum of squares in bfloat16, as the CPU does for contiguous images."""
    is_contiguous = x.layout.is_contiguous and any(size != 1 for size in x.sizes[2:])
    statistic = b.results[1]
    return b.device.type == "cpu" and is_contiguous and statistic is not None and statistic.dtype == torch.bfloat16


@rule(aten._native_batch_norm_legit_functional, fusible=False)
def _batch_norm(
    b: Builder,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_variance: View | None,
    training: bool,
    momentum: Any,
    eps: Any,
) -> Results:
    at, channel, others = _channels(x)
    element = b.widened(x, at)
    _require_parameters(weight, bias, x.dtype, element.dtype)
    running = [b.load(statistic, at[1:2], element.dtype) for statistic in (running_mean, running_variance) if statistic]
    if training:
        mean, squares = b.moments(element.to(torch.float64) if _widens_moments(b, x) else element, channel, others)
        if _rounds_squares(b, x):
            squares = squares.rounded(torch.bfloat16)
        count, rate = _count(others, squares), b.load(momentum, (), squares.dtype)
        rstd = _inverse_deviation(squares / count, b.load(eps, (), squares.dtype)).to(element.dtype)
        latest = (mean, squares / (count - 1))
        running = [rate * new + (1 - rate) * old.to(new.dtype) for new, old in zip(latest, running)]
        mean = mean.to(element.dtype)
    else:
        require(running)
        mean, rstd = running[0], _inverse_deviation(running[1], b.load(eps, (), element.dtype))
    scale = _affine(b, rstd, weight, None, at[1:2])
    y = _affine(b, (element - mean) * scale, None, bias, at[1:2])
    statistics = [Over(channel, statistic) for statistic in (mean, rstd, *running)]
    return y, *statistics[: len(b.results) - 1]


@rule(aten._native_batch_norm_legit_no_training)
def _frozen_batch_norm(b: Builder, x: View, weight: Any, bias: Any, mean: View, variance: View, *rest: Any) -> Results:
    return _batch_norm(b, x, weight, bias, mean, variance, False, *rest)


@rule(aten._native_batch_norm_legit.no_stats, fusible=False)
def _untracked_batch_norm(b: Builder, x: View, weight: Any, bias: Any, *rest: Any) -> Results:
    return _batch_norm(b, x, weight, bias, None, None, *rest)


@rule(aten.native_batch_norm_backward)
def _batch_norm_backward(
    b: Builder,
    grad: View,
    x: View,
    weight: View | None,
    running_mean: View | None,
    running_variance: View | None,
    saved_mean: View | None,
    saved_rstd: View | None,
    training: bool,
    eps: Any,
    wanted: list[bool],
) -> Results:
    at, channel, others = _channels(x)
    g = b.widened(grad, at)
    statistics = (saved_mean, saved_rstd) if training else (running_mean, running_variance)
    mean, spread = (b.load(statistic, at[1:2], g.dtype) for statistic in statistics)
    rstd = spread if training else _inverse_deviation(spread, b.load(eps, (), g.dtype))
    normalized = (b.widened(x, at) - mean) * rstd
    dweight, dbias = _parameter_gradients(b, g, normalized, channel, others)
    if training:
        share = 1 / _count(others, g)
        g = g - dbias.body * share - normalized * (dweight.body * share)
    return g * _affine(b, rstd, weight, None, at[1:2]), dweight, dbias


class _Groups:
    """Coordinates for a tensor whose channels fall into groups."""

    def __init__(self, x: View, groups: int) -> None:
        width = exact_quotient(x.sizes[1], groups)
        require(width is not None)
        assert width is not None
        self.at = axes(x.sizes)
        group, member = axes((groups, width), "g")
        self.grouped = (self.at[0], group * width + member, *self.at[2:])
        self.row = (self.at[0], group)
        self.keep, self.over = loops_of(self.row), loops_of((member, *self.at[2:]))
        self._group_of_channel = dict.fromkeys(loops_of([group]), floordiv(self.at[1], width))

    def per_element(self, statistic: Expr) -> Expr:
        return Rewriter(self._group_of_channel).expr(statistic)


@rule(aten.native_group_norm)
def _group_norm(b: Builder, x: View, weight: View | None, bias: View | None, *sizes_groups_eps: Any) -> Results:
    *_, count, eps = sizes_groups_eps
    groups = _Groups(x, count)
    require(groups.over)
    _require_parameters(weight, bias, x.dtype)
    element, is_cuda = b.widened(x, groups.grouped), b.device.type == "cuda"
    eps = b.load(eps, (), x.dtype if is_cuda else element.dtype)  # CUDA's kernel takes it in the input's type.
    mean, rstd = _statistics(b, element, groups.keep, groups.over, eps)
    if find(Remedy.ROUND_STATISTICS, aten.native_group_norm.default, b.device):
        mean, rstd = mean.rounded(x.dtype), rstd.rounded(x.dtype)
    y = (b.widened(x, groups.at) - groups.per_element(mean)) * groups.per_element(rstd)
    return _affine(b, y, weight, bias, groups.at[1:2]), Over(groups.keep, mean), Over(groups.keep, rstd)


@rule(aten.native_group_norm_backward)
def _group_norm_backward(b: Builder, grad: View, x: View, mean: View, rstd: View, weight: Any, *rest: Any) -> Results:
    groups = _Groups(x, rest[-2])
    require(groups.over and grad.sizes == x.sizes and mean.ndim == rstd.ndim == 2)
    dtype = arithmetic_type(x.dtype)
    center, scale = b.load(mean, groups.row, dtype), b.load(rstd, groups.row, dtype)
    g = _affine(b, b.widened(grad, groups.grouped), weight, None, groups.grouped[1:2])
    means = [b.mean(e, groups.keep, groups.over) for e in (g, g * ((b.widened(x, groups.grouped) - center) * scale))]
    center, scale, mean_g, mean_projection = map(groups.per_element, (center, scale, *means))
    at, channel, others = _channels(x)
    g, normalized = b.widened(grad, at), (b.widened(x, at) - center) * scale
    dx = (_affine(b, g, weight, None, at[1:2]) - mean_g - normalized * mean_projection) * scale
    return dx, *_parameter_gradients(b, g, normalized, channel, others)
