"""Steps of generation, which read each weight once for a few rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .case import Case, Setting
from .models import llama

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _one_token(network: nn.Module, tokens: Tensor) -> Case:
    """The step after these tokens, with a static key-value cache of twice their length."""
    from transformers import StaticCache

    cache = StaticCache(config=network.config, max_cache_len=2 * tokens.shape[1])
    with torch.no_grad():
        network.eval()(tokens, past_key_values=cache, use_cache=True)

    def decode(token: Tensor) -> Tensor:
        logits = network(token, past_key_values=cache, use_cache=True).logits
        for layer in cache.layers:
            layer.cumulative_length.sub_(1)  # The cache would overflow after some hundreds of timed steps.
        return logits

    caches = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    read = [*network.model.layers.parameters(), network.lm_head.weight, *caches]
    return Case(decode, [tokens[:, :1].clone()], updated=caches, least_bytes=sum(each.nbytes for each in read))


def grouped_llama(
    setting: Setting, width: int, sequences: int = 1, dtype: torch.dtype | None = None, layers: int | None = None
) -> Case:
    from transformers import LlamaConfig, LlamaForCausalLM

    depth, vocabulary, length = setting.pick(tiny=(1, 128, 8), cpu=(6, 4096, 128), gpu=(12, 32_000, 512))
    width = 192 if setting.scale == "tiny" else width
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers or depth,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 192,
    )
    network = LlamaForCausalLM(config).to(setting.device, dtype or setting.dtype)
    return _one_token(network, setting.indices(vocabulary, sequences, length))


def llama_decode(setting: Setting) -> Case:
    network, tokens = llama(setting)
    return _one_token(network.to(setting.device, setting.dtype), tokens[:1])


def decode_narrow(setting: Setting) -> Case:
    return grouped_llama(setting, 192)


def decode_wide(setting: Setting) -> Case:
    return grouped_llama(setting, 768)


def decode_batch_of_8(setting: Setting) -> Case:
    return grouped_llama(setting, 768, sequences=8)


def decode_bfloat16(setting: Setting) -> Case:
    return grouped_llama(setting, 768, dtype=torch.bfloat16)


def int8_layers(setting: Setting) -> Case:
    layers, width = setting.pick(tiny=(2, 64), cpu=(8, 1728), gpu=(8, 8192))
    weights = [(setting.indices(255, width, width) - 127).to(torch.int8) for _ in range(layers)]
    scales = [(1 + setting.randn(width).abs()) / (100 * width**0.5) for _ in range(layers)]

    def network(x: Tensor) -> Tensor:
        for weight, scale in zip(weights, scales):
            x = x + F.silu(F.linear(x, weight.to(x.dtype)) * scale)
        return x

    return Case(network, [setting.randn(1, width)], least_bytes=sum(each.nbytes for each in weights))


def lstm_steps(setting: Setting) -> Case:
    steps, sequences, width = setting.pick(tiny=(3, 2, 16), cpu=(24, 4, 128), gpu=(24, 16, 512))
    cell = nn.LSTMCell(width, width).to(setting.device, setting.dtype)

    def unrolled(inputs: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        for x in inputs:
            hidden, memory = cell(x, (hidden, memory))
        return hidden, memory

    return Case(unrolled, [setting.randn(steps, sequences, width), *setting.randn(2, sequences, width).unbind()])


@dataclass(kw_only=True)
class _Generation(Case):
    """Greedy generation by transformers. As there, the prompt is read eagerly and only later steps are compiled."""

    network: Any

    def forward(self, function: Callable[..., Any]) -> list[Tensor]:
        @functools.wraps(self.function)
        def forward(*, input_ids: Tensor, **rest: Any) -> Any:
            return (function if input_ids.shape[1] == 1 else self.function)(input_ids=input_ids, **rest)

        self.network.forward = forward
        lengths = {"min_new_tokens": 32, "max_new_tokens": 32, "use_cache": True}
        settings = {"do_sample": False, "cache_implementation": "static", "disable_compile": True, "pad_token_id": 0}
        return [self.network.generate(*self.inputs, **lengths, **settings)]


def smollm2_generate(setting: Setting) -> Case:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if setting.scale == "tiny":  # Nothing is downloaded.
        network, tokens = llama(setting)
        prompt = tokens[:1]
    else:
        network = AutoModelForCausalLM.from_pretrained(SMOLLM2)
        prompt = AutoTokenizer.from_pretrained(SMOLLM2)("The three laws of motion are", return_tensors="pt").input_ids
    network = network.to(setting.device, setting.dtype).eval()
    return _Generation(network.forward, [prompt.to(setting.device)], network=network)


ALL = (
    llama_decode,
    decode_narrow,
    decode_wide,
    decode_batch_of_8,
    decode_bfloat16,
    int8_layers,
    lstm_steps,
)
