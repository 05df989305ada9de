"""The blocks between a model's matrix products.

`least_bytes` counts passes over the activations: inputs, outputs, gradients, and the saves that eager's
semantics force.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .case import Case, Setting


def _activations(setting: Setting, cpu_width: int) -> Tensor:
    return setting.randn(*setting.pick(tiny=(2, 40, 64), cpu=(8, 512, cpu_width), gpu=(16, 2048, 4096)), grad=True)


def bias_gelu(setting: Setting) -> Case:
    x = _activations(setting, 1536)
    inputs = [x, setting.randn(x.shape[-1], grad=True)]
    # Eager saves the sum and not `x`, so the caller may overwrite `x`, and backward cannot read it.
    return Case(lambda x, bias: F.gelu(x + bias), inputs, trained=inputs, least_bytes=6 * x.nbytes)


def residual_rms_norm(setting: Setting) -> Case:
    def block(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        hidden = (x + residual).float()
        return weight * (hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    x = _activations(setting, 1024)
    inputs = [x, _activations(setting, 1024), setting.randn(x.shape[-1], grad=True)]
    return Case(block, inputs, trained=inputs, least_bytes=7 * x.nbytes)


def layer_norm(setting: Setting) -> Case:
    def block(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias)

    x = _activations(setting, 768)
    inputs = [x, *(setting.randn(x.shape[-1], grad=True) for _ in range(2))]
    return Case(block, inputs, trained=inputs, least_bytes=5 * x.nbytes)


def swiglu(setting: Setting) -> Case:
    inputs = [_activations(setting, 1024), _activations(setting, 1024)]
    return Case(lambda gate, up: F.silu(gate) * up, inputs, trained=inputs, least_bytes=8 * inputs[0].nbytes)


def cross_entropy(setting: Setting) -> Case:
    tokens, classes = setting.pick(tiny=(16, 208), cpu=(512, 16_000), gpu=(8192, 32_000))
    logits, labels = setting.randn(tokens, classes, grad=True), setting.indices(classes, tokens)

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)

    return Case(loss, [logits, labels], trained=[logits], least_bytes=4 * logits.nbytes)


def masked_softmax(setting: Setting) -> Case:
    def block(scores: Tensor, hidden: Tensor) -> Tensor:
        return (scores * 0.125).masked_fill(hidden, float("-inf")).softmax(-1)

    batch, heads, length = setting.pick(tiny=(2, 2, 32), cpu=(2, 12, 512), gpu=(8, 16, 2048))
    scores = setting.randn(batch, heads, length, length)
    hidden = torch.ones(length, length, dtype=torch.bool, device=setting.device).triu(1)
    return Case(block, [scores, hidden], least_bytes=2 * scores.nbytes)


def rotary_embedding(setting: Setting) -> Case:
    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def block(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rotate(query, cos, sin), rotate(key, cos, sin)

    batch, heads, length, width = setting.pick(tiny=(2, 2, 16, 32), cpu=(4, 16, 512, 64), gpu=(16, 32, 2048, 128))
    query, key = (setting.randn(batch, heads, length, width) for _ in range(2))
    angles = setting.randn(length, width)
    return Case(block, [query, key, angles.cos(), angles.sin()], least_bytes=4 * query.nbytes)


def call_overhead(setting: Setting) -> Case:
    return Case(lambda x, y: (x * y + 1).relu(), [setting.randn(16), setting.randn(16)])


ALL = (
    *(bias_gelu, residual_rms_norm, layer_norm, swiglu, cross_entropy),
    *(masked_softmax, rotary_embedding, call_overhead),
)
