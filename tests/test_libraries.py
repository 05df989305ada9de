"""The routes by which libraries reach the backend, as docs/switching.md gives them, on tiny random models.

Those marked `sweep` run with `pytest -m sweep tests/test_libraries.py`, after `pip install -e ".[test,libraries]"`.
"""

import copy

import pytest
import torch
import transformers
from torch import nn

from mutsafe_backend.diagnostics.record import recording

from .support import ramp
from .support.plans import kernels

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
ROUNDING = {"rtol": 1e-3, "atol": 1e-5}


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    """Libraries pass no options, so `strict` comes from the environment."""
    monkeypatch.setenv("MUTSAFE_STRICT", "1")
    with recording() as seen:
        yield seen
    assert kernels(seen)


def gradients(model, loss):
    loss.backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return found | dict(model.named_buffers()) | {"loss": loss}


@pytest.mark.skipif(not hasattr(torch.compiler, "set_default_backend"), reason="this torch has no default backend")
def test_the_default_backend(request):
    request.addfinalizer(lambda: torch.compiler.set_default_backend(None))
    torch.compiler.set_default_backend("mutsafe")
    assert torch.compile(lambda x: x + 1, options={"max_autotune": False})(ramp(2)).tolist() == [2, 3]


@pytest.mark.parametrize(("wrap", "expected"), [(float, 4), (torch.tensor, 1)], ids=["float", "tensor"])
def test_a_scheduled_rate_compiles_once_if_it_is_a_tensor(compilations, wrap, expected):
    def descended(compile):
        weight = nn.Parameter(ramp(4))
        weight.grad, optimizer = ramp(4), torch.optim.SGD([weight], lr=wrap(0.1))
        scheduler, step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), compile(lambda: optimizer.step())
        for _ in range(4):
            step()
            scheduler.step()
        return weight

    torch.testing.assert_close(descended(lambda step: torch.compile(step, backend="mutsafe")), descended(lambda f: f))
    assert len(compilations) == expected


@pytest.mark.sweep
def test_generate_with_a_compile_config(compilations):
    model, prompt = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval(), torch.randint(64, (2, 5))
    config = transformers.CompileConfig(backend="mutsafe", fullgraph=True)
    config._compile_all_devices = True  # Or `generate` compiles only on an accelerator.
    settings = {"min_new_tokens": 8, "max_new_tokens": 8, "cache_implementation": "static"}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected, actual = model.generate(prompt, **settings), model.generate(prompt, compile_config=config, **settings)
    torch.testing.assert_close((actual.sequences, actual.logits), (expected.sequences, expected.logits), **ROUNDING)
    assert len(compilations) == 1


@pytest.mark.sweep
def test_trainer_with_lora_and_gradient_checkpointing(compilations, tmp_path):
    peft = pytest.importorskip("peft")
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (8, 12))]

    def trained(**settings):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, use_cache=False))
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))
        settings |= {"max_steps": 3, "per_device_train_batch_size": 2, "report_to": [], "save_strategy": "no"}
        settings |= {"gradient_checkpointing": True, "optim": "sgd", "learning_rate": 1.0, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, **settings)
        transformers.Trainer(model, arguments, train_dataset=data).train()
        return model.state_dict()

    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        actual = trained(torch_compile_backend="mutsafe")
    torch.testing.assert_close(actual, trained(), **ROUNDING)
    assert any("silu" in kernel.name for kernel in kernels(compilations, "backward"))


@pytest.mark.sweep
@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm", "eager"])
def test_a_mixture_of_experts(experts, compilations):
    config = transformers.MixtralConfig(**SMALL | {"num_hidden_layers": 1}, num_local_experts=4)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts)
    twin, ids = copy.deepcopy(model), torch.randint(64, (2, 8))
    model.compile(backend="mutsafe")
    actual, expected = (gradients(each, each(ids, labels=ids, use_cache=False).loss) for each in (model, twin))
    torch.testing.assert_close(actual, expected, **ROUNDING)
    assert len(compilations) == 2 or experts == "eager"  # That one loops over the experts that were picked.


@pytest.mark.sweep
def test_a_diffusion_pipeline(compilations):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())

    def images():
        return pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=3, output_type="np").images

    expected = images()
    pipeline.unet.compile(backend="mutsafe", fullgraph=True)
    torch.testing.assert_close(images(), expected, rtol=1e-3, atol=1e-3)
    assert len(compilations) == 1


@pytest.mark.sweep
def test_the_repeated_blocks_of_a_diffusion_transformer(compilations):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=2, num_single_layers=2, axes_dims_rope=(4, 4, 8), **sizes
    ).eval()
    inputs = torch.randn(1, 16, 4), torch.randn(1, 6, 32), torch.randn(1, 32), torch.ones(1)
    positions = torch.randn(16, 3), torch.randn(6, 3)
    with torch.no_grad():
        expected = model(*inputs, *positions).sample
        model.compile_repeated_blocks(backend="mutsafe", fullgraph=True)
        torch.testing.assert_close(model(*inputs, *positions).sample, expected, **ROUNDING)
    assert len(compilations) < 4  # Blocks of one class share a graph if their inputs have the same strides.


@pytest.mark.sweep
def test_lightning(compilations):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Linear(16, 1))

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, batches = Regression(), list(zip(torch.randn(4, 6, 8), torch.randn(4, 6, 1)))
    twin = copy.deepcopy(model)
    for each in (torch.compile(model, backend="mutsafe"), twin):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
        trainer.fit(each, torch.utils.data.DataLoader(batches, batch_size=None))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **ROUNDING)
    assert kernels(compilations, "backward")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit", "test_convnext"])
def test_timm_with_stochastic_depth(name, compilations):
    model = pytest.importorskip("timm").create_model(name, num_classes=10, drop_path_rate=0.2)
    twin, batch = copy.deepcopy(model), torch.randn(4, 3, *((160, 160) if name == "test_vit" else (64, 64)))
    model.compile(backend="mutsafe", fullgraph=True)

    def step(model):
        torch.manual_seed(1)
        return gradients(model, nn.functional.cross_entropy(model(batch), torch.arange(4)))

    torch.testing.assert_close(step(model), step(twin), rtol=1e-3, atol=1e-4)
    assert kernels(compilations, "backward")
