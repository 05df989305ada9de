"""CUDA tensors through torch's own dispatch and Triton's own launcher, beside eager. Values are not the point."""

import pytest
import torch

from mutsafe_backend.quirks import Remedy
from mutsafe_backend.quirks.table import QUIRKS
from mutsafe_backend.runtime import triton_devices
from tests.quirks import test_table
from tests.support import Compiler, assert_matches_eager

from . import stub
from .conftest import ON_CUDA, ON_STUB
from .models import Decoder, Encoder, convolutions, tokens

pytestmark = ON_CUDA


def decoding(compile):
    model, given = Decoder(torch.float32), tokens(1)[0]
    step = compile(model)
    return torch.no_grad()(lambda: (step(*given)[0], model.cache))


def _training(compile, model, x):
    step, x = compile(model), x.requires_grad_()

    def train():
        y = step(x)
        return y, torch.autograd.grad(y, [x, *model.parameters()], torch.ones_like(y)), list(model.buffers())

    return train


def attention(compile):
    return _training(compile, Encoder(), torch.randn(2, 16, 64, device="cuda"))


def convolution(compile):
    return _training(compile, convolutions(), torch.randn(2, 8, 12, 12, device="cuda"))


def optimizer(compile):
    weights = [torch.randn(n, 8, device="cuda", requires_grad=True) for n in (1, 8, 8, 64)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    adamw = torch.optim.AdamW(weights, capturable=True)
    adamw.step()
    step = compile(lambda: adamw.step())
    return lambda: (step(), weights, adamw.state_dict()["state"])


PROGRAMS = [decoding, attention, convolution, optimizer]


@pytest.mark.parametrize("program", PROGRAMS)
def test_shapes_strides_and_dtypes_are_eagers(program):
    assert_matches_eager(lambda compile: program(compile)(), target="auto", tolerance=1e-3)


@ON_STUB
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_step_launches_no_more_than_eager_and_never_waits(program):
    counts = []
    for compile in (lambda fn: fn, Compiler(strict=True)):
        step = program(compile)
        step()
        with stub.counting() as taken:
            step()
        counts.append(taken)
    eager, ours = counts
    assert ours.triton > 0 == eager.triton and ours.syncs == 0
    assert ours.launches <= eager.launches, f"eager: {eager}; compiled: {ours}"


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x, host: (x + 1) * host, torch.float32),
        (lambda x, host: (x + 1).view(2, 2) @ x.view(2, 2), torch.int64),
        (lambda x, host: x.neg() & x, torch.float16),
        (lambda x, host: (x + 1).softmax(0), torch.int32),
    ],
    ids=["two devices", "integer product", "bits of floats", "integer softmax"],
)
def test_what_eager_refuses_on_cuda_is_refused(fn, dtype):
    for each in (fn, Compiler(strict=True)(fn)):
        with pytest.raises(RuntimeError):
            each(torch.ones(4, device="cuda", dtype=dtype), torch.ones(4))


@pytest.mark.parametrize("groups", [1, 4])
def test_a_shuffle_that_moves_nothing_shares_its_inputs_memory(groups):
    def case(compile):
        x = torch.randn(1, 4, 3, 3, device="cuda")
        return x, compile(lambda x: torch.channel_shuffle(x, groups))(x)

    assert_matches_eager(case, target="auto", uncompiled="moves no channel")


@pytest.mark.parametrize(
    ("quirk", "arguments"),
    list(test_table.cases(q for q in QUIRKS if q.device == "cuda" and q.remedy is not Remedy.ROUND_STATISTICS)),
)
def test_torch_has_the_quirks_that_show_without_values(quirk, arguments):
    test_table.assert_entry_is_current(quirk, arguments)


def test_each_launcher_is_built_once_beside_its_kernel_and_outside_the_lock(monkeypatch):
    from mutsafe_backend.compat import triton_compiler  # It imports Triton, which a CPU build of torch lacks.

    built, build = [], triton_compiler.build_launcher

    def noted(binary):
        built.append((len(binary.src.signature), triton_compiler._LOADING.locked()))
        build(binary)

    monkeypatch.setattr(triton_compiler, "build_launcher", noted)
    triton_devices.device_for.cache_clear()
    x = torch.ones(8, 8, device="cuda")
    Compiler(strict=True)(lambda x: (((x.sin() @ x).cos() @ x).tanh() @ x).exp() + x)(x)
    assert len(built) == len({length for length, _ in built}) < 4
    assert built and not any(is_locked for _, is_locked in built)
