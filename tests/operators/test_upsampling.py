"""Upsampling stays one operator until it is lowered, and its backward is never a scatter."""

import pytest
import torch
from torch.nn import functional

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.plan import Invoke

from ..support import assert_same, mixed


def _run(fn, shape, layout=torch.contiguous_format):
    x = mixed(*shape).contiguous(memory_format=layout).requires_grad_()
    y = fn(x)
    y.backward(mixed(*y.shape))
    return y, x.grad


def _library_calls(compilations):
    return [
        step.call.origin.operator
        for compilation in compilations
        for step in compilation.plan.work
        if isinstance(step, Invoke)
    ]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("shape", "keywords", "left_to_aten"),
    [
        ((2, 3, 4, 5), {"scale_factor": 2.0}, []),
        ((2, 3, 2, 4, 5), {"scale_factor": (1.0, 2.0, 4.0), "mode": "nearest-exact"}, []),
        ((2, 3, 4), {"scale_factor": 41.0}, ["nearest1d", "nearest1d_backward"]),
        ((2, 3, 4, 5), {"scale_factor": 2.0, "mode": "bilinear"}, ["bilinear2d_backward"]),
        ((2, 3, 4), {"scale_factor": 3.0, "mode": "linear", "align_corners": True}, ["linear1d_backward"]),
        ((2, 3, 4, 5), {"scale_factor": 1.7, "mode": "bicubic"}, ["bicubic2d", "bicubic2d_backward"]),
    ],
)
def test_upsampling(compile, target, shape, keywords, left_to_aten, dynamic):
    def fn(x):
        return functional.interpolate(x, **keywords).sin()

    with recording() as compilations:
        assert_same(_run(fn, shape), _run(compile(fn, fullgraph=True, dynamic=dynamic), shape))
    if target != "aten":
        calls = [name for name in _library_calls(compilations) if "upsample" in name or "index" in name]
        assert calls == [f"aten.upsample_{name}.default" for name in left_to_aten]


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_channels_stay_last(compile, mode):
    def fn(x):
        return functional.interpolate(x, size=(8, 10), mode=mode) * 2

    assert_same(*(_run(each, (2, 3, 4, 5), torch.channels_last) for each in (fn, compile(fn))))


def test_other_backends_get_torchs_own_kernels_back(compile):
    operator = torch.ops.aten.upsample_nearest2d.vec
    before = dict(operator.py_kernels)
    compile(lambda x: functional.interpolate(x, scale_factor=2))(mixed(1, 2, 3, 3))
    assert operator.py_kernels == before


def test_a_batch_that_depends_on_data_may_be_empty(compile):
    def fn(x, kept):
        return functional.interpolate(x[kept], scale_factor=2.0) + 1, functional.interpolate(x[:0], scale_factor=2.0)

    compiled = compile(fn, fullgraph=True)
    for kept in ([True, False, True], [False] * 3):
        assert_same(*(each(mixed(3, 2, 3, 3), torch.tensor(kept)) for each in (fn, compiled)))


def test_between_convolutions(compile):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.Upsample(scale_factor=2), torch.nn.Conv2d(4, 4, 3)]
    model = torch.nn.Sequential(*layers, torch.nn.Upsample(scale_factor=2, mode="bilinear"), torch.nn.Conv2d(4, 2, 3))
    assert_same(*(_run(each, (2, 3, 6, 6)) for each in (model, compile(model))))
