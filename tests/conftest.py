"""Options and fixtures for every test."""

import pytest
import torch

from mutsafe_backend.options import TARGETS

from .support import Compiler

pytest_plugins = ["tests.triton.plugin"]


def pytest_addoption(parser):
    parser.addoption("--target", choices=TARGETS, default="auto", help="mutsafe's `target` option")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::mutsafe_backend.MutsafeWarning")


@pytest.fixture(scope="session")
def target(request):
    return request.config.getoption("--target")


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
