"""What only a real GPU can show."""

import subprocess
import sys

import pytest
import torch

from tests.support import Compiler, assert_same

from .conftest import NO_GPU

pytestmark = NO_GPU


def update(state, x, at):
    state.mul_(0.5).index_add_(0, at, x.softmax(-1))
    return state.sum(0)


def arguments():
    torch.manual_seed(0)
    return [each.cuda() for each in (torch.randn(512, 256), torch.randn(64, 256), torch.randint(512, (64,)))]


@pytest.mark.parametrize("autotune", [False, True])
def test_a_compiled_function_can_be_captured_in_a_cuda_graph(launches, autotune):
    compiled, ours, theirs = Compiler(strict=True, autotune=autotune)(update), arguments(), arguments()
    compiled(*ours)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(*ours)
    for _ in range(2):
        graph.replay()
    expected = [update(*theirs) for _ in range(3)][-1]
    assert_same((expected, theirs), (result, ours))
    assert launches


def test_a_call_uses_the_current_stream_and_does_not_wait_for_it(launches):
    compiled, ours, theirs = Compiler(strict=True)(update), arguments(), arguments()
    compiled(*arguments())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        ours[0].zero_()
        result = compiled(*ours)
    assert not stream.query()
    stream.synchronize()
    theirs[0].zero_()
    assert_same((update(*theirs), theirs), (result, ours))
    assert launches


def test_a_tensor_of_more_elements_than_32_bits_count(launches):
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB of free memory on the GPU")
    x = torch.zeros((1 << 16) + 1, 1 << 16, dtype=torch.uint8, device="cuda")
    x[-1, -1] = 5
    peaks = Compiler(strict=True)(lambda x: x.add_(1).amax(-1))(x)
    assert peaks[:-1].eq(1).all() and peaks[-1] == 6 and x[-1, 0] == 1 and launches


def test_a_bad_index_is_a_device_assert():
    """In a process of its own, since nothing runs on the GPU afterwards."""
    script = """
import torch
gather = torch.compile(lambda x, at: x[at] + 1, backend="mutsafe", options={"strict": True})
gather(torch.ones(4, device="cuda"), torch.tensor([0, 4], device="cuda"))
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode and "an index is out of bounds" in result.stdout + result.stderr
