"""`flex_attention` and its backward as the products and the softmax that eager runs, for fusion to put together."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat.higher_order import flex_attention, flex_attention_backward, flex_backward_in_eager, flex_scores_in_eager


def _forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each query's logsumexp and largest score in units of log 2."""
    group = query.shape[1] // key.shape[1]
    key, value = (each.repeat_interleave(group, 1).expand(query.shape[0], -1, -1, -1) for each in (key, value))
    _, scores = flex_scores_in_eager(query, key, value, *rest)
    result = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value.to(query.dtype)
    return result, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


WRITTEN_OUT: dict[Any, Callable[..., Any]] = {flex_attention: _forward, flex_attention_backward: flex_backward_in_eager}
