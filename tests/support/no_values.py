"""Comparing everything but the values in tensors, for a stub of CUDA whose kernels compute nothing."""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves


def ignoring_values():
    """A patch of `assert_close`, through which `assert_same` and the generated programs compare values."""
    return mock.patch.object(torch.testing, "assert_close", _assert_same_types)


@contextlib.contextmanager
def ignoring_values_untraced():
    """For tests that trace nothing: patches of `torch.equal`, and of `repr`, which garbage can keep busy for ever."""
    equal = mock.patch.object(torch, "equal", lambda first, second: first.shape == second.shape)
    with equal, mock.patch.object(torch.Tensor, "__repr__", lambda tensor: str(_type(tensor))):
        yield


def _assert_same_types(actual, expected, **_):
    got, wanted = ([_type(leaf) for leaf in tree_leaves(tree)] for tree in (actual, expected))
    assert got == wanted, f"eager {wanted}, compiled {got}"


def _type(leaf):
    return (leaf.dtype, tuple(leaf.shape), leaf.layout, leaf.device) if isinstance(leaf, torch.Tensor) else type(leaf)
