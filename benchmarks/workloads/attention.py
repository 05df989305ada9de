"""Attention that ATen has no fused kernel for, in inference."""

import math

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .case import Case, Setting


def _operands(setting: Setting) -> list[Tensor]:
    sizes = setting.pick(tiny=(1, 2, 128, 16), cpu=(1, 8, 1536, 64), gpu=(2, 16, 2048, 64))
    return [setting.randn(*sizes) for _ in range(3)]


def flex_window_alibi(setting: Setting) -> Case:
    operands = _operands(setting)
    _, heads, length, _ = operands[0].shape
    slopes = 0.5 ** torch.arange(1, heads + 1, device=setting.device)

    def in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < length // 6)

    def alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + slopes[head] * (key - query)

    mask = create_block_mask(in_window, None, None, length, length, device=setting.device)
    return Case(lambda q, k, v: flex_attention(q, k, v, alibi, mask), operands)


def soft_capped_attention(setting: Setting) -> Case:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = 30 * torch.tanh(q @ k.mT / (30 * math.sqrt(q.shape[-1])))
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(is_future, -math.inf).softmax(-1) @ v

    return Case(attend, _operands(setting))


ALL = (flex_window_alibi, soft_capped_attention)
