"""Norms and deviations of rows that are long enough to be cut into chunks, on whichever device the tests use."""

import torch
import torch.nn.functional as F

from tests.support import conformance


@conformance
def test_batch_and_group_norms_of_long_rows(compile):
    """Contiguous and channels-last, with a last chunk that is not full."""

    def f(images, pixels, mean, variance):
        contiguous = F.batch_norm(images, mean, variance, training=True)
        return contiguous, F.batch_norm(pixels, None, None, training=True), F.group_norm(pixels, 2)

    images, pixels = torch.randn(5, 3, 43, 47) + 2, torch.randn(3, 17, 19, 8).permute(0, 3, 1, 2) + 0.5
    running = torch.zeros(3), torch.ones(3)
    return compile(f)(images, pixels, *running), running


@conformance
def test_deviations_of_long_and_of_flat_rows(compile):
    """A flat row has a deviation of exactly zero, and so no gradient."""
    x, flat = torch.randn(1031, 140) + 5, torch.full((2, 777), 0.7, requires_grad=True)
    *results, none = compile(lambda x, flat: (x.std(), *torch.var_mean(x, 0), flat.std(1)))(x, flat)
    return results, none == 0, torch.autograd.grad(none.sum(), flat)
