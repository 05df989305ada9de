"""Differentiates a result again and again."""

import torch


def leaf(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype).requires_grad_()


def slopes(results, inputs, create_graph=True):
    """The gradients of a loss that is not linear in the results, so that what backward is given has a history too."""
    loss = sum(result.sin().sum() for result in results if result is not None and result.requires_grad)
    return torch.autograd.grad(loss, inputs, create_graph=create_graph, allow_unused=True)


def derivatives(result, inputs, order=2):
    """A result and its derivatives up to an order. The strides of a gradient are not promised."""
    found = [[result]]
    for remaining in reversed(range(order)):
        found.append(slopes(found[-1], inputs, create_graph=remaining > 0))
    return [
        [each if each is None else each.clone(memory_format=torch.contiguous_format) for each in row] for row in found
    ]
