"""Training and serving tiny, randomly initialised models. Nothing is downloaded."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    StaticCache,
    ViTConfig,
    ViTForImageClassification,
)

from tests.support import conformance
from tests.support.training import adamw, state, train

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama():
    config = LlamaConfig(vocab_size=50, num_key_value_heads=1, initializer_range=0.3, pad_token_id=0, **SMALL)
    return LlamaForCausalLM(config)


def resnet():
    block = pytest.importorskip("torchvision.models.resnet").BasicBlock
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
    stem = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)]
    return nn.Sequential(*stem, block(4, 8, 2, shortcut), *head)


@conformance
def test_gpt2_adamw_tied_weights(compile):
    """AdamW steps on GPT-2, whose head is tied to its embedding, with dropout on."""
    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = GPT2LMHeadModel(config), torch.randint(50, (2, 8))
    model.loss_type = "ForCausalLM"  # otherwise transformers logs a warning, which breaks the graph
    f = compile(lambda ids: model(ids, labels=ids, use_cache=False).loss, fullgraph=True)
    return train(model, adamw(model), lambda: f(ids))


@conformance
def test_llama_accumulate_and_clip(compile):
    """Llama with gradient accumulation over two micro-batches and compiled clipping."""
    model = llama()
    optimizer, norms = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    f = compile(lambda ids: model(ids, labels=ids, use_cache=False).loss, fullgraph=True)
    clip = compile(lambda params: nn.utils.clip_grad_norm_(params, 0.5, foreach=True))
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(2):
            (f(torch.randint(50, (2, 8))) / 2).backward()
        norms.append(clip(list(model.parameters())))
        optimizer.step()
    return norms, state(model)


@conformance
def test_bert_padded_dynamic(compile):
    """Masked-language-model BERT on padded batches of changing length, with dynamic=True."""
    model = BertForMaskedLM(BertConfig(vocab_size=50, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **SMALL))
    f = compile(lambda ids, labels: model(ids, ids != 0, labels=labels).loss, fullgraph=True, dynamic=True)
    lengths = iter([7, 9, 12])

    def loss():
        ids = torch.randint(1, 50, (3, next(lengths)))
        ids[0, -2:] = 0
        return f(ids, ids.masked_fill(ids % 3 == 0, -100))

    return train(model, adamw(model), loss)


@conformance
def test_vit_sgd(compile):
    """SGD steps on ViT with interpolated position embeddings and label smoothing."""
    model = ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, num_labels=5, **SMALL))

    def f(x, y):
        return F.cross_entropy(model(x, interpolate_pos_encoding=True).logits, y, label_smoothing=0.1)

    f, x, y = compile(f, fullgraph=True), torch.randn(2, 3, 12, 12), torch.tensor([1, 4])
    return train(model, torch.optim.SGD(model.parameters(), lr=0.01), lambda: f(x, y))


@conformance
def test_resnet_batch_norm_statistics(compile):
    """A ResNet updates its running statistics in training and then uses them in evaluation."""
    model, x, y = resnet(), torch.randn(4, 3, 12, 12), torch.randint(5, (4,))
    f = compile(model, fullgraph=True)
    trained = train(model, torch.optim.SGD(model.parameters(), lr=0.1), lambda: F.cross_entropy(f(x), y))
    model.eval()
    with torch.no_grad():
        return trained, f(x)


@conformance
def test_generate_static_cache(compile):
    """Greedy generate() writes into a static key-value cache."""
    model, ids = llama().eval(), torch.randint(3, 50, (2, 4))
    cache = StaticCache(config=model.config, max_cache_len=10)
    model.forward = compile(model.forward, fullgraph=True)
    tokens = model.generate(
        ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=4, disable_compile=True
    )
    return tokens, [(layer.keys, layer.values) for layer in cache.layers]


@conformance
def test_inference_mode(compile):
    """Serving under inference_mode, with a ring buffer that is an inference tensor."""
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()

    def f(x, ring):
        out = model(x)
        ring.copy_(ring.roll(1, 0))
        ring[0] = out.mean((0, 1))
        return out

    f = compile(f, fullgraph=True)
    with torch.inference_mode():
        ring = torch.zeros(3, 8)
        return [f(torch.randn(2, 5, 8), ring) for _ in range(2)], ring
