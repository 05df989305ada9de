"""Steps are ordered so that little is alive at once."""

import torch

from tests.support import Compiler, assert_same
from tests.support.plans import allocations


def test_a_large_weight_gradient_waits_until_the_saved_activations_are_gone():
    def loss(x, layer, head):
        for _ in range(8):
            x = (x @ layer).tanh()
        return (x @ head).square().sum()

    x, weights = torch.randn(64, 64), [(torch.randn(64, width) / 8).requires_grad_() for width in (64, 512)]
    compiled = Compiler(target="c", strict=True)(loss)
    assert_same(*(torch.autograd.grad(f(x, *weights), weights) for f in (loss, compiled)))
    result = compiled(x, *weights)
    sizes = allocations(lambda: torch.autograd.grad(result, weights))
    assert sizes.index(weights[1].nbytes) > len(sizes) // 2
