"""Options and fixtures for every test."""

import pytest
import torch

from mutsafe_backend.options import TARGETS

from .support import Compiler
from .support.haste import hasten_dynamo

pytest_plugins = ["tests.triton.plugin"]

_FATAL = "it passes a bad index or a zero divisor; on a GPU the first ends the process and the second does not raise"
# Tests of whole programs that keep CPU tensors whatever `--device` says, by the start of their names.
_ON_CPU = {
    "tests/conformance/test_bad_indices.py": _FATAL,
    "tests/conformance/test_numerics.py::test_integer_division": _FATAL,
    "tests/conformance/test_distributed.py": "its ranks talk through gloo",
    "tests/conformance/test_higher_order.py::test_flex_attention": "it builds its mask on the CPU",
    "tests/fuzz/": _FATAL,
    "tests/operators/": "its list of known differences is the CPU's",
    "tests/runtime/": "it is about the host's memory and threads, and a default device holds for one thread only",
}


def pytest_addoption(parser):
    parser.addoption("--target", choices=TARGETS, default="auto", help="mutsafe's `target` option")
    parser.addoption("--device", help="for the tensors of whole programs; cuda if there is one and the target uses it")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::mutsafe_backend.MutsafeWarning")
    if config.option.device is None:
        config.option.device = "cuda" if config.option.target != "c" and torch.cuda.is_available() else "cpu"
    elif config.option.device.startswith("cuda") and not torch.cuda.is_available():
        raise pytest.UsageError(f"--device {config.option.device} needs a GPU, and torch finds none")


def pytest_report_header(config):
    yield f"target: {config.option.target}, device: {config.option.device}"
    if config.option.device != "cpu":
        yield from (f"on the CPU: {name}, because {reason}" for name, reason in _ON_CPU.items())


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
    if chosen == "cpu" or "target" not in request.fixturenames or request.node.nodeid.startswith(tuple(_ON_CPU)):
        yield "cpu"
        return
    with torch.device(chosen):
        yield chosen
    if chosen.startswith("cuda"):
        torch.cuda.synchronize()  # Or a kernel's fault would be blamed on a later test.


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
def fresh_torch():
    """No test reuses another's graphs, or depends on the random numbers that it drew."""
    torch.compiler.reset()
    torch.manual_seed(0)
