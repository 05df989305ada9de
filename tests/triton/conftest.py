import pytest
import torch

from mutsafe_backend.runtime import triton_devices

from .kernels import Bench
from .scrutiny import in_mode

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and torch finds none")


@pytest.fixture(autouse=True)
def needs_triton():
    pytest.importorskip("triton", reason="needs Triton, which is not installed")


@pytest.fixture(params=["cpu", "stressed", "simulated", pytest.param("cuda", marks=NO_GPU)])
def bench(request):
    """Runs a test in the interpreter, there again under stress, from its PTX, and on a GPU, with new tensors there."""
    device = "cuda:0" if request.param == "cuda" else "cpu"
    with torch.device(device), in_mode(request.param):
        yield Bench(device, is_stressed=request.param == "stressed")


@pytest.fixture
def launches(monkeypatch):
    """The name of each generated kernel that is launched, in the interpreter or on a GPU."""
    from mutsafe_backend.triton_interpreter import Interpreter

    names = []

    def counting(runner):
        def counted(device, variant):
            run = runner(device, variant)
            return lambda programs, args: names.append(variant.name) or run(programs, args)

        return counted

    for kind in (Interpreter, triton_devices.Gpu):
        monkeypatch.setattr(kind, "runner", counting(kind.runner))
    return names


@pytest.fixture
def driver(monkeypatch, tmp_path):
    from triton.runtime import driver as selection

    from mutsafe_backend.compat import triton_compiler

    from .driver import MockDriver

    mock = MockDriver()
    monkeypatch.setattr(selection, "_active", mock)
    monkeypatch.setattr(triton_compiler, "has_driver", lambda: True)
    monkeypatch.setenv("MUTSAFE_CACHE_DIR", str(tmp_path))
    triton_devices.device_for.cache_clear()
    yield mock
    triton_devices.device_for.cache_clear()
