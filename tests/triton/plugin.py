"""Holds the Triton kernels of every test to what a GPU would ask of them.

Each kernel that the interpreter runs must also compile to an sm_90 binary, and may touch only the
tensors that it was given. `scrutiny` has the options that ask for more.
"""

from unittest import mock

import pytest

from mutsafe_backend.codegen.triton.kernel import TritonKernel
from mutsafe_backend.runtime import triton_devices
from mutsafe_backend.schedule.gpu import blocks

from .fence import fenced
from .kernels import compile_for
from .scrutiny import add_options, in_mode


def pytest_addoption(parser):
    add_options(parser.addoption)
    parser.addoption("--no-sm90", action="store_true", help="do not compile the interpreter's kernels for sm_90")


@pytest.fixture(autouse=True)
def triton_kernels(request, _compiled):
    """After the test, compiles what the interpreter was given, with the blocks that a GPU would have."""
    if not triton_devices.is_installed():
        yield
        return
    launched = {}
    geometry = TritonKernel.geometry

    def recording(kernel, symbols, misaligned, chosen):
        if kernel.device.is_interpreter:
            on_gpu = geometry(kernel, symbols, misaligned, blocks.choose(kernel.nest, *kernel.extents(symbols)))
            launched.setdefault((on_gpu.variant.text, on_gpu.variant.types), on_gpu.variant)
        return geometry(kernel, symbols, misaligned, chosen)

    mode = request.config.option.triton_mode
    with mock.patch.object(TritonKernel, "geometry", recording), in_mode(mode), fenced():
        yield
    if not request.config.getoption("--no-sm90"):
        for key in launched.keys() - _compiled:
            assert compile_for("sm_90", launched[key]).asm["cubin"]
            _compiled.add(key)


@pytest.fixture(scope="session")
def _compiled():
    return set()
