import pytest
import torch

from . import stub
from .recording import Driver

ON_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU or the stub; test_stub.py runs it")
ON_STUB = pytest.mark.skipif(not stub.is_active(), reason="needs the stub's counts; test_stub.py runs it")


@pytest.fixture(autouse=True)
def needs_triton():
    pytest.importorskip("triton", reason="needs Triton, which is not installed")


@pytest.fixture
def recorder():
    with Driver().installed() as driver:
        yield driver
