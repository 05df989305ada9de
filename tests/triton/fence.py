"""Fails an interpreted kernel that loads or stores outside the storages of its launch. On a GPU that may be fatal."""

import contextlib
import threading
from unittest import mock

import numpy as np
import torch

from mutsafe_backend.codegen.triton.batch import BatchLauncher

# The builder's methods that access memory, and the positions of their pointers and masks.
_ACCESSES = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}
_launch = threading.local()


def launch_spans():
    """The first address of each storage of the running launch, and the one past its end."""
    return _launch.spans.T.tolist() if hasattr(_launch, "spans") else None


@contextlib.contextmanager
def within(tensors):
    """Makes the storages of these tensors those of the running launch."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    spans = sorted((storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages)
    _launch.spans = np.array([(0, 0), *spans], np.uint64).T
    try:
        yield
    finally:
        del _launch.spans


@contextlib.contextmanager
def fenced():
    from mutsafe_backend.triton_interpreter.builder import Builder

    call = BatchLauncher.__call__

    def noting_storages(launcher, *args):
        if not launcher.kernels[0].device.is_interpreter:  # Autotuning's trials have memory of their own.
            return call(launcher, *args)
        with within(arg for arg in args if isinstance(arg, torch.Tensor)):
            return call(launcher, *args)

    def checking(access, pointers_at, mask_at):
        def checked(builder, *args):
            if hasattr(_launch, "spans"):
                (starts, ends), pointers = _launch.spans, args[pointers_at].data
                addresses = pointers[np.broadcast_to(args[mask_at].data, pointers.shape).astype(bool)]
                is_inside = addresses < ends[np.searchsorted(starts, addresses, "right") - 1]
                assert is_inside.all(), "a kernel accesses memory outside its tensors"
            return access(builder, *args)

        return checked

    methods = {name: checking(getattr(Builder, name), *positions) for name, positions in _ACCESSES.items()}
    with mock.patch.object(BatchLauncher, "__call__", noting_storages), mock.patch.multiple(Builder, **methods):
        yield
