"""Whole networks from transformers and torchvision, with random weights. The transformers have few layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .case import Case, Setting

# A network, and a batch for it.
Model = Callable[[Setting], tuple[nn.Module, Tensor]]


def _transformer_sizes(setting: Setting) -> dict[str, Any]:
    layers, width = setting.pick(tiny=(1, 64), cpu=(4, 384), gpu=(12, 768))
    return {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // 64}


def _tokens(setting: Setting) -> tuple[int, Tensor]:
    vocabulary, *sizes = setting.pick(tiny=(128, 2, 16), cpu=(8192, 4, 128), gpu=(32_000, 16, 512))
    return vocabulary, setting.indices(vocabulary, *sizes)


def _images(setting: Setting) -> Tensor:
    return setting.randn(*setting.pick(tiny=(4, 3, 64, 64), cpu=(4, 3, 224, 224), gpu=(64, 3, 224, 224)))


def gpt2(setting: Setting) -> tuple[nn.Module, Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel

    vocabulary, tokens = _tokens(setting)
    sizes = _transformer_sizes(setting) | {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary, use_cache=False, **sizes)), tokens


def llama(setting: Setting) -> tuple[nn.Module, Tensor]:
    from transformers import LlamaConfig, LlamaForCausalLM

    (vocabulary, tokens), sizes = _tokens(setting), _transformer_sizes(setting)
    sizes["intermediate_size"] = sizes["hidden_size"] * 8 // 3
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes)), tokens


def bert(setting: Setting) -> tuple[nn.Module, Tensor]:
    from transformers import BertConfig, BertForMaskedLM

    (vocabulary, tokens), sizes = _tokens(setting), _transformer_sizes(setting)
    sizes["intermediate_size"] = sizes["hidden_size"] * 4
    return BertForMaskedLM(BertConfig(vocab_size=vocabulary, **sizes)), tokens


def vit(setting: Setting) -> tuple[nn.Module, Tensor]:
    from transformers import ViTConfig, ViTForImageClassification

    images, sizes = _images(setting), _transformer_sizes(setting)
    sizes["intermediate_size"] = sizes["hidden_size"] * 4
    return ViTForImageClassification(ViTConfig(image_size=images.shape[-1], num_labels=1000, **sizes)), images


def resnet18(setting: Setting) -> tuple[nn.Module, Tensor]:
    import torchvision

    return torchvision.models.resnet18(), _images(setting)


def mobilenet_v2(setting: Setting) -> tuple[nn.Module, Tensor]:
    import torchvision

    return torchvision.models.mobilenet_v2(), _images(setting)


def _case(model: Model, training: bool, setting: Setting) -> Case:
    network, batch = model(setting)
    network = network.to(setting.device, setting.dtype).train(training)

    def predict(batch: Tensor) -> Tensor:
        output = network(batch)
        return getattr(output, "logits", output)

    def loss(batch: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(predict(batch).flatten(0, -2), labels)

    if not training:
        return Case(predict, [batch])
    labels = setting.indices(100, len(batch)) if batch.is_floating_point() else batch.roll(-1, 1).flatten()
    return Case(loss, [batch, labels], trained=list(network.parameters()))


ALL = {
    f"{model.__name__}_{'training' if training else 'inference'}": functools.partial(_case, model, training)
    for model in (gpt2, llama, bert, vit, resnet18, mobilenet_v2)
    for training in (False, True)
}
