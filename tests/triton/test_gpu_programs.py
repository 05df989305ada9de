"""What a program on a GPU needs and one on a CPU does not, read off the plans for fake CUDA tensors."""

import pytest
import torch

from benchmarks.triton_plans import without_running
from mutsafe_backend import MutsafeWarning
from mutsafe_backend.compat.fakes import FakeTensorMode
from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.expr import Const
from mutsafe_backend.ir.plan import Invoke, Launch
from tests.support import Compiler

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fake_tensors():
    with FakeTensorMode(), without_running():
        yield


def _gpu(*shape, dtype=torch.float32):
    return torch.empty(shape, device="cuda", dtype=dtype)


def _steps(kind, fn, *args):
    with recording() as compilations:
        Compiler(strict=True)(fn, fullgraph=True)(*args)
    return [step for compilation in compilations for step in compilation.plan.work if isinstance(step, kind)]


def _is_non_blocking(step):
    return step.call.kwargs.get("non_blocking", False) or step.call.args[2:] == (True,)


def test_sums_keep_their_scalars_in_float32():
    x = _gpu(64, dtype=torch.bfloat16)
    (launch,) = _steps(Launch, lambda x: torch.add(x - 1000.5, x, alpha=257), x)
    assert {node.number for node in launch.kernel.nodes if isinstance(node, Const)} >= {1000.5, 257}


def test_pointwise_results_have_eagers_strides():
    x, y = torch.empty_strided((4, 6), (1, 4), device="cuda"), _gpu(4, 6)
    results = Compiler(strict=True)(lambda x, y: (torch.xlogy(x, y), torch.copysign(x, y)), fullgraph=True)(x, y)
    assert [result.stride() for result in results] == [(1, 4)] * 2


def test_a_remainder_of_negative_positions_is_not_taken_for_contiguous():
    from benchmarks.triton_binaries import access_widths
    from mutsafe_backend.codegen.triton import emit

    from .kernels import compile_for

    def gather(x):
        return x.index_select(0, torch.arange(-1024, 1024, device="cuda").fmod(16) + 16)

    launch = _steps(Launch, gather, _gpu(32))[-1]
    kernel = emit([[launch.kernel]])[0].launch.kernels[0]
    widths = access_widths(compile_for("sm_90", kernel.expected.variant), kernel.expected.variant.text)
    assert widths["p0"] == {32}


def test_a_transfer_waits_only_if_the_graph_touches_the_hosts_side():
    def fn(host, gpu):
        up, down = host.to("cuda", non_blocking=True), gpu.to("cpu", non_blocking=True)
        return up, down, (host + 1).to("cuda", non_blocking=True), (gpu + 1).to("cpu", non_blocking=True) * 2

    transfers = _steps(Invoke, fn, torch.empty(8), _gpu(8))
    assert list(map(_is_non_blocking, transfers)) == [True, True, False, False]


def test_a_copy_from_the_host_goes_straight_to_its_destination():
    (step,) = _steps(object, lambda gpu, host: aten.copy_(gpu, host, True), _gpu(8), torch.empty(8))
    assert step.call.function == "aten.copy_.default" and _is_non_blocking(step)


def test_a_gpu_whose_driver_triton_cannot_build_is_left_to_aten(monkeypatch):
    from mutsafe_backend.compat import triton_compiler

    def without_a_c_compiler():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton_compiler, "has_driver", lambda: True)
    monkeypatch.setattr(triton_compiler, "driver", without_a_c_compiler)
    with pytest.warns(MutsafeWarning, match="running on ATen.*Failed to find C compiler"), recording() as compilations:
        torch.compile(lambda x: x.sin() + 1, backend="mutsafe", options={"target": "auto"})(_gpu(8))
    assert [type(step) for step in compilations[0].plan.work if isinstance(step, Invoke | Launch)] == [Invoke, Invoke]


@pytest.mark.parametrize(
    ("filters", "groups", "dynamic", "gains"),
    [((128, 128), 1, False, True), ((128, 32), 4, False, False), ((128, 128), 1, True, False)],
    ids=["plain", "grouped", "dynamic"],
)
def test_float32_convolutions_are_channels_last_where_that_gains(filters, groups, dynamic, gains):
    def fn(x, weight):
        return torch.conv2d(torch.conv2d(x, weight, groups=groups).relu(), weight, groups=groups)

    with recording() as compilations:
        result = Compiler(strict=True)(fn, fullgraph=True, dynamic=dynamic)(_gpu(2, 128, 9, 9), _gpu(*filters, 3, 3))
    convolutions = compilations[0].decomposed.graph.find_nodes(op="call_function", target=aten.convolution.default)
    images = [node.args[0].meta["val"] for node in convolutions]
    assert [image.is_contiguous(memory_format=torch.channels_last) for image in images] == [gains] * 2
    assert result.is_contiguous()
