"""Published models, which these tests download. Those marked `sweep` run with `pytest -m sweep`."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers

from mutsafe_backend.diagnostics.record import recording
from tests.support.plans import kernels, library_calls

FUSED = re.compile("norm|softmax|relu|gelu|silu|tanh|sigmoid|threshold|nll_loss")


def tokens(limit=1000):
    return torch.randint(5, limit, (2, 16))


def images(side):
    return torch.randn(4, 3, side, side)


def distilgpt2():
    model, ids = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), tokens()
    return model, lambda model: F.cross_entropy(
        model(ids, use_cache=False).logits.flatten(0, 1), ids.roll(-1).flatten()
    )


def resnet(name):
    timm = pytest.importorskip("timm")
    model, batch, labels = timm.create_model(f"hf_hub:timm/{name}", pretrained=True), images(64), torch.arange(4)
    return model, lambda model: F.cross_entropy(model(batch.to(model.fc.weight.dtype)), labels)


def bert():
    model, ids = transformers.AutoModelForMaskedLM.from_pretrained("google-bert/bert-base-uncased"), tokens()
    return model, lambda model: model(ids, ids > 100, labels=ids).loss


def t5():
    model, ids, labels = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), tokens(), tokens()
    return model, lambda model: model(ids, labels=labels, use_cache=False).loss


def vit():
    model, batch = (
        transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        images(224),
    )
    return model, lambda model: model(batch[:1], labels=torch.tensor([3])).loss


def whisper():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    sound, labels = torch.randn(2, 80, 3000), tokens()
    return model, lambda model: model(sound.to(model.proj_out.weight.dtype), labels=labels, use_cache=False).loss


def train(model, loss_of, steps):
    torch.manual_seed(1)
    optimizer, seen = torch.optim.SGD(model.train().parameters(), lr=1e-4), {}
    for step in range(steps):
        optimizer.zero_grad()
        seen[f"loss {step}"] = loss = loss_of(model)
        loss.backward()
        optimizer.step()
    gradients = {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return seen, gradients, dict(model.named_buffers())


def assert_close_in_norm(expected, actual, tolerance):
    """A gradient that is zero in theory is all rounding error, so each tensor is allowed a share of the largest."""
    assert list(expected) == list(actual)
    largest = max((tensor.double().norm() for tensor in expected.values()), default=0)
    for name, tensor in expected.items():
        error = (actual[name].double() - tensor.double()).norm()
        assert error <= tolerance * (tensor.double().norm() + 1e-3 * largest), name


def assert_trains_like_eager(model, loss_of, compile, steps):
    def assert_agrees_with(eager_model):
        for wanted, got, tolerance in zip(train(eager_model, loss_of, steps), actual, (1e-4, 1e-2, 1e-4)):
            assert_close_in_norm(wanted, got, tolerance)

    with recording() as compilations:
        actual = train(copy.deepcopy(model), compile(loss_of), steps)
    try:
        assert_agrees_with(copy.deepcopy(model))
    except AssertionError:  # On some CPUs it is eager that strays from float64, by far more than its rounding.
        assert_agrees_with(model.double())
    assert kernels(compilations, "forward") and kernels(compilations, "backward")
    assert not list(filter(FUSED.search, library_calls(compilations)))


@pytest.mark.parametrize("load", [distilgpt2, lambda: resnet("resnet18.a1_in1k")], ids=["distilgpt2", "resnet18"])
def test_three_training_steps(load, compile):
    assert_trains_like_eager(*load(), compile, steps=3)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "load", [bert, t5, vit, whisper, pytest.param(lambda: resnet("resnet50.a1_in1k"), id="resnet50")]
)
def test_inference_and_a_training_step(load, compile):
    model, loss_of = load()
    with torch.no_grad(), recording() as compilations:
        torch.testing.assert_close(compile(loss_of)(model.eval()), loss_of(model), rtol=1e-4, atol=1e-4)
    assert kernels(compilations)
    assert_trains_like_eager(model, loss_of, compile, steps=1)


def test_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("MUTSAFE_STRICT", "1")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (8, 12))]

    def final_loss(**settings):
        torch.manual_seed(0)
        settings |= {"max_steps": 3, "per_device_train_batch_size": 2, "report_to": [], "save_strategy": "no"}
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, disable_tqdm=True, **settings)
        return (
            transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data)
            .train()
            .training_loss
        )

    expected = final_loss()
    with recording() as compilations:
        assert final_loss(torch_compile_backend="mutsafe") == pytest.approx(expected, rel=1e-4)
    assert kernels(compilations, "backward")
