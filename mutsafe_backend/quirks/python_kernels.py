"""Fixes that give an operator other kernels in torch's Python dispatcher, which ignores the decomposition table."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat.operators import Operator
from ..compat.python_dispatch import DispatchKey, Kernels
from ..compat.tensor_state import suggest_memory_format

_ABOVE_AUTOGRAD = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def below_autograd(operator: Operator) -> Kernels:
    """The operator's own kernels, without those that would decompose it before autograd sees it."""
    return {key: kernel for key, kernel in operator.py_kernels.items() if key not in _ABOVE_AUTOGRAD}


def upsampling(operator: Operator) -> Kernels:
    whole = operator.overloadpacket.default
    if operator is whole:
        return {DispatchKey.Meta: _fake_result}
    return operator.py_kernels | dict.fromkeys(_ABOVE_AUTOGRAD, functools.partial(_by_size, whole))


def upsampling_backward(operator: Operator) -> Kernels:
    return {DispatchKey.Meta: lambda gradient, size, input_size, *_: _fake_result(gradient, input_size[2:])}


def _by_size(operator: Operator, x: Tensor, size: Sequence[Any] | None, *options: Any) -> Tensor:
    """Call the overload that takes a size and scales, for `vec`, which takes one. ATen's own `vec` refuses symbols."""
    *align_corners, scales = options
    if size is None:
        size = [old * int(by) if by == int(by) else torch.sym_int(old * by) for old, by in zip(x.shape[2:], scales)]
    return operator(x, size, *align_corners, *(scales or ()))


def _fake_result(x: Tensor, size: Sequence[Any], *_: Any) -> Tensor:
    """The fake kernel of upsampling. Torch's own fails on an empty batch, and on sizes that depend on data."""
    sizes = [*x.shape[:2], *size]
    return torch.empty(sizes, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))
