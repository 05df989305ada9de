import pytest
import torch

from .kernels import Bench
from .plugin import stressed

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and torch finds none")


@pytest.fixture(autouse=True)
def needs_triton():
    pytest.importorskip("triton")


@pytest.fixture(params=["cpu", "stressed", pytest.param("cuda", marks=NO_GPU)])
def bench(request):
    """Runs a test in the interpreter, there again under stress, and on a GPU, with new tensors on that device."""
    device = "cuda:0" if request.param == "cuda" else "cpu"
    with torch.device(device), stressed(request.param == "stressed"):
        yield Bench(device)
