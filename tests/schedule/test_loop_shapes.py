"""Each way of arranging loops, at sizes that leave remainders and are large enough for threads."""

import pytest
import torch
import torch.nn.functional as F

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.expr import Op
from tests.support import assert_matches_eager, assert_same
from tests.support.plans import kernels


@pytest.fixture(autouse=True)
def three_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_transposed_operands_of_every_width(dynamic, target):
    def f(x, others, cube):
        return [x + other.t() for other in others], x.mul_(others[0].t()), cube.permute(2, 1, 0).contiguous()

    def case(compile):
        types = (torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.bool)
        sizes = ((259, 133), (9, 70)) if dynamic else ((259, 133),)
        compiled = compile(f, dynamic=dynamic)
        return [
            compiled(torch.randn(m, n), [(torch.randn(n, m) * 2).round().to(t) for t in types], torch.randn(11, 3, m))
            for m, n in sizes
        ]

    assert_matches_eager(case, target=target)


def test_a_channels_last_norm_takes_one_square_root_for_each_channel(compile):
    def f(x, weight):
        return F.batch_norm(x, None, None, weight, weight, training=True)

    x, weight = torch.randn(3, 19, 21, 23).contiguous(memory_format=torch.channels_last), torch.randn(19)
    with recording() as compilations:
        assert_same(f(x, weight), compile(f, options={"target": "c"})(x, weight))
    rooting = [k for k in kernels(compilations) if any(isinstance(n, Op) and n.name == "sqrt" for n in k.nodes)]
    assert [[var.extent for var in kernel.parallel_axes] for kernel in rooting] == [[19]]
