"""Options and fixtures for every test."""

import contextlib

import pytest
import torch

from mutsafe_backend.caching.shelves import DiskShelf
from mutsafe_backend.options import TARGETS

from .support import Compiler
from .support.devices import default_device, turn_off_tf32
from .support.haste import hasten_dynamo
from .support.no_values import ignoring_values, ignoring_values_untraced
from .support.placement import NEEDS_VALUES, ON_CPU, reason_in

pytest_plugins = ["tests.triton.plugin"]


def pytest_addoption(parser):
    parser.addoption("--target", choices=TARGETS, default="auto", help="mutsafe's `target` option")
    parser.addoption("--device", help="for the tensors of whole programs; cuda if there is one and the target uses it")
    parser.addoption("--no-values", action="store_true", help="compare all but values, as the stub of CUDA needs")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::mutsafe_backend.MutsafeWarning")
    if config.option.device is None:
        config.option.device = "cuda" if config.option.target != "c" and torch.cuda.is_available() else "cpu"
    elif config.option.device.startswith("cuda") and not torch.cuda.is_available():
        raise pytest.UsageError(f"--device {config.option.device} needs a GPU, and torch finds none")
    turn_off_tf32()
    if config.option.no_values:
        patch = ignoring_values()
        patch.start()  # Before collection, since tests import the function by name.
        config.add_cleanup(patch.stop)


def pytest_report_header(config):
    yield f"target: {config.option.target}, device: {config.option.device}"
    if config.option.device != "cpu":
        yield from (f"on the CPU: {name}, because {reason}" for name, reason in ON_CPU.items())
    if config.option.no_values:
        yield "--no-values: the values in tensors are NOT compared"


def pytest_collection_modifyitems(config, items):
    for item in items if config.option.no_values else ():
        if reason := reason_in(NEEDS_VALUES, item.nodeid):
            item.add_marker(pytest.mark.skip(reason=f"needs values: {reason}"))
        elif "bench" in item.fixturenames:  # A hand-built kernel fills given tensors, so only values can differ.
            item.add_marker(pytest.mark.xfail(raises=AssertionError, reason="it ran until it asserted a value itself"))


def pytest_collection_finish():
    hasten_dynamo()


@pytest.fixture(scope="session")
def target(request):
    chosen = request.config.getoption("--target")
    if chosen == "triton":
        pytest.importorskip("triton", reason="--target triton needs Triton, which is not installed")
    return chosen


@pytest.fixture(autouse=True)
def device(request):
    """Where new tensors are made, in every test that takes the `target`."""
    chosen = request.config.option.device
    if chosen == "cpu" or "target" not in request.fixturenames or reason_in(ON_CPU, request.node.nodeid):
        yield "cpu"
        return
    with default_device(chosen):
        yield chosen
    if chosen.startswith("cuda"):
        torch.cuda.synchronize()  # Or a kernel's fault would be blamed on a later test.


@pytest.fixture(autouse=True)
def kernel_values(request):
    """Extends `--no-values` to the tests of hand-built kernels, which also compare with `torch.equal`."""
    is_ignored = request.config.option.no_values and "bench" in request.fixturenames
    with ignoring_values_untraced() if is_ignored else contextlib.nullcontext():
        yield


@pytest.fixture
def compile(target):
    """`torch.compile` with this backend, under `strict`, for the chosen target."""
    return Compiler(target=target, strict=True)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUTSAFE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def stored_graphs(monkeypatch):
    """Graphs are stored but not loaded, since another test may have broken a stage on purpose."""
    monkeypatch.setattr(DiskShelf, "read", lambda self, name: None)


@pytest.fixture(autouse=True)
def fresh_torch():
    """No test reuses another's graphs, or depends on the random numbers that it drew."""
    torch.compiler.reset()
    torch.manual_seed(0)
