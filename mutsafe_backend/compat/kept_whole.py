"""Keeps upsampling and the shrink activations whole while AOTAutograd traces.

Torch's Python dispatcher decomposes them above autograd, whatever the decomposition table says. Upsampling's backward
is then a scatter for each corner, many times slower than eager's kernel, and a shrunk NaN gets another gradient.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._prims_common import suggest_memory_format

from .operators import Operator

_UPSAMPLING = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
_ABOVE_AUTOGRAD = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)

Kernels = dict[DispatchKey, Callable[..., Any]]


@contextlib.contextmanager
def operators_kept_whole() -> Iterator[None]:
    """Have this thread dispatch to our kernels, while every other keeps torch's.

    An operator is shared by all threads, so it gets a class whose tables depend on the thread that reads them.
    Dynamo's lock admits one trace at a time.
    """
    classes = {operator: type(operator) for operator in _own_kernels()}
    try:
        for operator, kernels in _own_kernels().items():
            tables = {"py_kernels": kernels, "_dispatch_cache": {}}
            fields = {name: _in_this_thread(name, table) for name, table in tables.items()}
            operator.__class__ = type(classes[operator].__name__, (classes[operator],), fields)
        yield
    finally:
        for operator, original in classes.items():
            operator.__class__ = original


def _in_this_thread(name: str, table: dict[DispatchKey, Any]) -> property:
    thread = threading.get_ident()
    return property(lambda operator: table if threading.get_ident() == thread else vars(operator)[name])


@functools.cache
def _own_kernels() -> dict[Operator, Kernels]:
    kernels: dict[Operator, Kernels] = {}
    for name in _UPSAMPLING:
        forward, backward = getattr(torch.ops.aten, name), getattr(torch.ops.aten, f"{name}_backward").default
        by_size = functools.partial(_by_size, forward.default)
        kernels[forward.vec] = forward.vec.py_kernels | dict.fromkeys(_ABOVE_AUTOGRAD, by_size)
        kernels[forward.default] = {DispatchKey.Meta: _fake_result}
        kernels[backward] = {DispatchKey.Meta: _fake_gradient}
    for operator in (torch.ops.aten.hardshrink.default, torch.ops.aten.softshrink.default):
        kernels[operator] = {key: kernel for key, kernel in operator.py_kernels.items() if key not in _ABOVE_AUTOGRAD}
    return kernels


def _by_size(operator: Operator, x: Tensor, size: Sequence[Any] | None, *options: Any) -> Tensor:
    """The overload that takes a size or scales, in terms of the one that takes both. ATen's refuses symbols."""
    *align_corners, scales = options
    if size is None:
        size = [old * int(by) if by == int(by) else torch.sym_int(old * by) for old, by in zip(x.shape[2:], scales)]
    return operator(x, size, *align_corners, *(scales or ()))


def _fake_result(x: Tensor, size: Sequence[Any], *_: Any) -> Tensor:
    """Torch's own fails on an empty batch, and on sizes that depend on data."""
    sizes = [*x.shape[:2], *size]
    return torch.empty(sizes, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _fake_gradient(gradient: Tensor, size: Sequence[Any], input_size: Sequence[Any], *_: Any) -> Tensor:
    return _fake_result(gradient, input_size[2:])
