"""Holds the Triton kernels of every test to what a GPU would ask of them.

Each kernel that the interpreter runs must also compile to an sm_90 binary, and may touch only the
tensors that it was given. Under `--triton-stress` the interpreter has tiny blocks and runs its programs
last to first, which exposes races between them.
"""

import contextlib
from unittest import mock

import pytest

from mutsafe_backend.codegen.triton import blocks
from mutsafe_backend.codegen.triton.blocks import Blocks
from mutsafe_backend.codegen.triton.kernel import TritonKernel
from mutsafe_backend.codegen.triton.nest import has_ordered_stores
from mutsafe_backend.runtime import triton_devices
from mutsafe_backend.runtime.triton_devices import Interpreter

from .fence import fenced

_MOST_BLOCKS = 6  # Along one axis. A large tensor gets larger blocks, or a test would take minutes.


def pytest_addoption(parser):
    parser.addoption("--triton-stress", action="store_true", help="interpret with tiny blocks, in reverse order")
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

    is_stressed = request.config.getoption("--triton-stress")
    with mock.patch.object(TritonKernel, "geometry", recording), stressed(is_stressed), fenced():
        yield
    if not request.config.getoption("--no-sm90"):
        for key in launched.keys() - _compiled:
            assert compile_for("sm_90", launched[key]).asm["cubin"]
            _compiled.add(key)


@pytest.fixture(scope="session")
def _compiled():
    return set()


def compile_for(architecture, variant):
    from mutsafe_backend.compat.triton_compiler import target_named

    return triton_devices.compile_for(target_named(architecture), variant)


@contextlib.contextmanager
def stressed(enabled=True):
    """Kernels that are emitted and run inside have tiny blocks, and their programs run in reverse order."""
    if not enabled:
        yield
        return
    in_order = set()  # On a CPU the last of several writes to one element wins, and tests may expect that.
    geometry, launch = TritonKernel.geometry, Interpreter.launch

    def tiny(kernel, symbols, misaligned, chosen):
        if not kernel.device.is_interpreter:
            return geometry(kernel, symbols, misaligned, chosen)
        rows, columns = kernel.extents(symbols)
        found = geometry(kernel, symbols, misaligned, Blocks(_tiny(rows, 2), _tiny(columns, 4), 1))
        if has_ordered_stores(kernel.kernel):
            in_order.add(found.variant.name)
        return found

    def backwards(interpreter, variant, programs, args):
        step = 1 if variant.name.startswith(tuple(in_order)) else -1
        with mock.patch.object(interpreter, "order", lambda count: range(count)[::step]):
            return launch(interpreter, variant, programs, args)

    with mock.patch.object(TritonKernel, "geometry", tiny), mock.patch.object(Interpreter, "launch", backwards):
        yield


def _tiny(extent, least):
    return min(max(least, 1 << (extent // _MOST_BLOCKS).bit_length()), 1024)
