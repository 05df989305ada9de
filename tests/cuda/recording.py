"""CUDA graphs with values: a driver that records a capture's launches on CPU tensors, and replays them.

It keeps of each launch what a graph keeps: addresses, sizes and scalars, but no tensor. Generated kernels are replayed
in Triton's interpreter, and library calls by ATen. A pool is filled with garbage whenever a real one might be.
"""

import contextlib
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mutsafe_backend.codegen.triton.batch import BatchLauncher
from mutsafe_backend.compat import cuda_graphs
from mutsafe_backend.compat.tensor_state import storage_key
from mutsafe_backend.cudagraphs import arena, capture
from mutsafe_backend.runtime.tensors import copy_elements, with_bits_toggled

_launch, _recorded = BatchLauncher.__call__, capture._recorded


class Driver:
    def __init__(self):
        self.captures = self.replays = self.reserved = 0
        self.memory = 1 << 40
        self.thread = threading.local()  # Its `stream`, the `graph` that it records, and the storages `given` to that.

    @contextlib.contextmanager
    def installed(self):
        functions = {
            "is_gpu": lambda device: device.type == "cpu",
            "current_stream": lambda device: getattr(self.thread, "stream", 0),
            "is_capturing": lambda: False,
            "total_bytes": lambda device: self.memory,
            "reserved_bytes": lambda device: self.reserved,
            "Recorder": lambda device: _Recorder(self),
        }
        with (
            mock.patch.multiple(cuda_graphs, **functions),
            mock.patch.object(BatchLauncher, "__call__", lambda launcher, *args: self._launch(launcher, args)),
            mock.patch.object(capture, "_recorded", self._without_effect),
            mock.patch.object(arena, "_arenas", {}),
        ):
            yield self

    def _launch(self, launcher, args):
        failed = _launch(launcher, *args)
        if not (graph := getattr(self.thread, "graph", None)):
            return failed
        graph.add(lambda *args: _assert_passed(_launch(launcher, *args)), args, {}, None)
        return 0  # A failed check shows in the replay.

    def _without_effect(self, interface, launch, inputs, record):
        """A capture does no work. Here it must, for library calls to return anything, so that work is undone."""
        self.thread.given = set(map(storage_key, _with_memory([inputs, interface.constants])))
        with undone(inputs):
            return _recorded(interface, launch, inputs, record)


@contextlib.contextmanager
def undone(inputs):
    """Put back the random state and the contents of these tensors' storages."""
    contents = [(storage := tensor.untyped_storage(), storage.clone()) for tensor in _with_memory(inputs)]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for storage, before in contents:
            storage.copy_(before)


class _Recorder:
    def __init__(self, driver):
        self._driver, self._pool = driver, {}

    def record(self, function, *, shares_pool, drawing):
        driver = self._driver
        graph = driver.thread.graph = _Graph(driver, self._pool if shares_pool else {})
        try:
            with graph:
                result = function()
        finally:
            driver.thread.graph = None
        graph.spoil_pool()
        driver.captures += 1
        return graph, result


class _Graph(TorchDispatchMode):
    def __init__(self, driver, pool):
        super().__init__()
        self._driver, self._pool, self._steps = driver, pool, []
        self._stream = cuda_graphs.current_stream(None)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.add(function, args, kwargs or {}, result)
        return result

    def add(self, function, args, kwargs, result):
        with torch._C._DisableTorchDispatch():
            for tensor in _with_memory((args, kwargs, result)):
                if (key := storage_key(tensor)) not in self._driver.thread.given and key not in self._pool:
                    self._pool[key] = tensor.untyped_storage()
                    self._driver.reserved += self._pool[key].nbytes()
            operands = set(map(storage_key, _with_memory((args, kwargs))))
            fresh = [None if storage_key(each) in operands else _at_address(each) for each in _with_memory(result)]
            self._steps.append((function, *tree_map_only(torch.Tensor, _at_address, (args, kwargs)), fresh))

    def replay(self):
        assert cuda_graphs.current_stream(None) == self._stream, "only one stream orders the uses of a pool"
        self.spoil_pool()
        for function, args, kwargs, fresh in self._steps:
            for target, result in zip(fresh, _with_memory(function(*args, **kwargs)), strict=True):
                if target is not None:
                    copy_elements(target, result)
        self._driver.replays += 1

    def spoil_pool(self):
        for storage in self._pool.values():
            storage.fill_(0xFF)


def _with_memory(tree):
    return [leaf for leaf in tree_leaves(tree) if storage_key(leaf) is not None]


def _at_address(tensor):
    """The same memory, without keeping it alive."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    with torch.inference_mode(False):
        twin = torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
        return with_bits_toggled(twin, tensor.is_conj(), tensor.is_neg())


def _assert_passed(failed):
    if failed:
        raise RuntimeError("device-side assert triggered")
