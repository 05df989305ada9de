"""Channels-last convolutions on a CPU. They stay library calls, but get their operands in the quickest form."""

from dataclasses import replace
from typing import Any

import torch

from ...ir.index import product
from ...ir.layout import Layout, axes
from ...ir.program import Returned
from ...ir.values import View
from ..builder import Builder, Over, partition_loops
from ..reasons import TUNED
from ..table import aten, require, rule
from .matmul import matrix_product


@rule(aten.convolution, fusible=False)
def _convolution(b: Builder, x: View, weight: View, bias: View | None, *geometry: Any) -> View:
    _require_channels_last(b, x, b.out)
    if _is_product(weight, *geometry):
        return _product(b, b.out, _pixels(x), _transposed(_filters(weight)), bias)
    arguments = (x, _channels_last(b, weight), bias, *geometry)
    b.call(aten.convolution.default, arguments, returns=(Returned(b.out, ()),), reason=TUNED)
    return b.out


@rule(aten.convolution_backward, fusible=False)
def _convolution_backward(b: Builder, grad: View, x: View, weight: View, bias_sizes: Any, *rest: Any) -> list[Any]:
    *geometry, wanted = rest
    of_x, of_weight, of_bias = results = [view if is_wanted else None for view, is_wanted in zip(b.results, wanted)]
    _require_channels_last(b, grad, x, *filter(None, (of_x, of_weight)))
    require(results == b.results, TUNED)
    if _is_product(weight, *geometry):
        others, channel = partition_loops(at := axes(grad.sizes), [1])
        return [
            of_x and _product(b, of_x, _pixels(grad), _filters(weight)),
            of_weight and _product(b, of_weight, _transposed(_pixels(grad)), _pixels(x)),
            of_bias and Over(channel, b.sum(b.load(grad, at), channel, others)),
        ]
    arguments = (grad, x, _channels_last(b, weight), bias_sizes, *rest)
    returns = tuple(Returned(view, (place,)) for place, view in enumerate(results) if view)
    b.call(aten.convolution_backward.default, arguments, returns=returns, reason=TUNED)
    return results


def _require_channels_last(b: Builder, *tensors: View) -> None:
    require(b.emitter_for(b.device) == "c" and all(x.ndim == 4 and x.layout.numel != 0 for x in tensors), TUNED)
    require(all(x.layout.is_channels_last for x in tensors), TUNED)


def _channels_last(b: Builder, weight: View) -> View:
    """A kernel's channels-last copy of the weight, which ATen would otherwise make element by element."""
    require(not weight.layout.is_channels_last, TUNED)
    _, channels, height, width = weight.sizes
    layout = Layout(weight.sizes, (height * width * channels, 1, width * channels, channels))
    return b.copy(weight, b.temporary(weight.dtype, layout))


def _is_product(
    weight: View, stride: list[int], padding: list[int], dilation: Any, transposed: bool, _: Any, groups: int
) -> bool:
    """Whether each pixel is just multiplied by a matrix, which `mm` does sooner and, unless told not to, as exactly."""
    is_pointwise = weight.sizes[2:] == (1, 1) and set(stride) == {1} and set(padding) == {0}
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    is_exact = weight.dtype == torch.float32 and precision in ("none", "ieee")
    return is_pointwise and is_exact and not transposed and groups == 1


def _pixels(x: View) -> View:
    batch, channels, *plane = x.sizes
    return replace(x, layout=Layout((product([batch, *plane]), channels), (channels, 1), x.layout.offset))


def _filters(weight: View) -> View:
    return replace(weight, layout=Layout(weight.sizes[:2], weight.layout.strides[:2], weight.layout.offset))


def _transposed(matrix: View) -> View:
    return replace(matrix, layout=Layout(matrix.sizes[::-1], matrix.layout.strides[::-1], matrix.layout.offset))


def _product(b: Builder, result: View, left: View, right: View, bias: View | None = None) -> View:
    return replace(matrix_product(b, left, right, bias), layout=result.layout)
