"""A small Llama, trained and decoding, and a ResNet in training, with random weights, against eager."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch.utils._pytree import keystr, tree_flatten_with_path
from torchvision.models.resnet import BasicBlock, ResNet
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from benchmarks.measure import largest_error
from tests.support import Compiler, assert_same
from tests.support.devices import recording_replays
from tests.support.differential import expect_compilation
from tests.support.haste import hasten_dynamo
from tests.support.no_values import ignoring_values
from tests.support.training import adamw, train

from ..results import Outcome
from .torch_worker import TorchWorker

_VOCABULARY = 1000
_STEPS = 6  # Enough for a CUDA graph to be captured, and then replayed more than once.


def _llama(is_tiny):
    layers, width = (1, 64) if is_tiny else (4, 256)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY, num_attention_heads=4, num_key_value_heads=2, **sizes))


def llama_training(compile, device, is_tiny, dtype=torch.float32):
    model = _llama(is_tiny).to(device)

    def loss(tokens):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            return model(tokens, labels=tokens, use_cache=False).loss

    loss = compile(loss, fullgraph=True)
    return train(model, adamw(model), lambda: loss(torch.randint(_VOCABULARY, (4, 64)).to(device)), _STEPS)


def llama_decoding(compile, device, is_tiny, dtype=torch.float32):
    """The tokens are given, since a near tie would send greedy decoding two ways. Every step's logits are kept."""
    model = _llama(is_tiny).to(device, dtype).eval()
    cache = StaticCache(config=model.config, max_cache_len=32)

    def predict(tokens):
        return model(tokens, past_key_values=cache, use_cache=True).logits

    step = compile(predict, fullgraph=True)
    with torch.no_grad():
        predict(torch.randint(_VOCABULARY, (2, 9)).to(device))
        logits = [step(torch.randint(_VOCABULARY, (2, 1)).to(device)) for _ in range(2 * _STEPS)]
    return logits, [(layer.keys, layer.values) for layer in cache.layers]


def resnet_training(compile, device, is_tiny):
    """The learning rate is tiny, since training amplifies the rounding error that flips a ReLU."""
    model = ResNet(BasicBlock, [1 if is_tiny else 2] * 4, num_classes=10).to(device)
    count, side = (8, 48) if is_tiny else (16, 96)
    loss = compile(lambda images, labels: F.cross_entropy(model(images), labels), fullgraph=True)

    def next_loss():
        return loss(torch.randn(count, 3, side, side).to(device), torch.randint(10, (count,)).to(device))

    return train(model, torch.optim.SGD(model.parameters(), lr=1e-6), next_loss, _STEPS)


# Each program, and the relative error that rounding explains in any one of its tensors.
_PROGRAMS = {
    "resnet training": (resnet_training, 3e-2),
    "llama training": (llama_training, 2e-3),
    "llama training in bfloat16": (functools.partial(llama_training, dtype=torch.bfloat16), 0.15),
    "llama decoding": (llama_decoding, 1e-4),
    "llama decoding in bfloat16": (functools.partial(llama_decoding, dtype=torch.bfloat16), 3e-2),
}


def serve(connection):
    worker = TorchWorker(connection)
    hasten_dynamo()
    captures = (False, True) if worker.settings.device == "cuda" else (False,)
    cases = {
        name + " with cudagraphs" * cudagraphs: (*program, cudagraphs)
        for (name, program), cudagraphs in itertools.product(_PROGRAMS.items(), captures)
    }
    worker.serve(cases, lambda name: _compare(*cases[name], worker.settings))


def _compare(program, tolerance, cudagraphs, settings):
    def run(compile):
        torch.compiler.reset()
        torch.manual_seed(0)
        return program(compile, settings.device, settings.scale == "tiny")

    expected = run(lambda function, **_: function)
    with expect_compilation("auto"), recording_replays() as replays:
        actual = run(Compiler(strict=True, cudagraphs=cudagraphs))
    assert bool(replays) == cudagraphs, f"{len(replays)} CUDA graphs were replayed"
    with ignoring_values():
        assert_same(expected, actual)
    if not settings.values:
        return Outcome("passed")
    errors = _errors(expected, actual)
    worst = max(errors, key=errors.get)
    summary = f"the largest relative error is {errors[worst]:.2g}, of {tolerance:.2g} allowed, in result{worst}"
    evidence = "\n".join(f"{error:10.2g} {path}" for path, error in errors.items())
    return Outcome("passed" if errors[worst] <= tolerance else "failed", summary, evidence)


def _errors(expected, actual):
    wanted, got = (tree_flatten_with_path(tree)[0] for tree in (expected, actual))
    return {keystr(path): largest_error([a], [b]) for (path, a), (_, b) in zip(wanted, got)}
