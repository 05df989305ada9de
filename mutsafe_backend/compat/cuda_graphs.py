"""Torch's CUDA graphs, and the state of torch that decides whether a call may be replayed."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch

from .autograd import saved_tensor_hooks
from .garbage import without_collection

Result = TypeVar("Result")

_C: Any = torch._C
_SPOILED: list[torch.cuda.CUDAGraph] = []  # After a failed capture, torch's allocators keep pointers to the graph.

copy_each = torch._foreach_copy_  # One launch for dense tensors of one dtype.


class Graph(Protocol):
    def replay(self) -> None:
        """Enqueue the captured work on the current stream."""


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def current_stream(device: torch.device) -> int:
    return int(_C._cuda_getCurrentRawStream(device.index))


def is_capturing() -> bool:
    return bool(_C._cuda_isCurrentStreamCapturing())


def is_dispatch_mode_active() -> bool:
    return bool(_C._len_torch_dispatch_stack())


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None


def library_settings() -> tuple[Any, ...]:
    """The global switches by which ATen, cuBLAS and cuDNN choose their kernels on each call."""
    return (
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_deterministic(),
        _C._get_deterministic_algorithms(),
    )


def storage_holders(storage: torch.UntypedStorage) -> int:
    """How many tensors, and other holders in C++, keep this storage alive."""
    return int(_C._storage_Use_Count(storage._cdata))


def total_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def reserved_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device)


def release_unused_pools() -> None:
    torch.cuda.empty_cache()


class RandomState:
    """The state that a GPU's default generator has now. A capture keeps it, though `graphsafe_set_state` may swap it.

    Torch does not say whether two generators share a state, so that is told from their seeds and offsets.
    """

    def __init__(self, device: torch.device) -> None:
        self._default = torch.cuda.default_generators[device.index]
        self._own = self._default.graphsafe_get_state()

    def draws_as_default(self) -> bool:
        own, default = self._own, self._default
        return (own.initial_seed(), own.get_offset()) == (default.initial_seed(), default.get_offset())

    def replay(self, graph: Graph) -> None:
        """Replay a graph that draws from this state. If the default is now a clone of it, only the clone advances."""
        before = self._own.get_offset()
        graph.replay()
        if (after := self._own.get_offset()) != before and self._default.get_offset() == before:
            self._own.set_offset(before)
            self._default.set_offset(after)


class Recorder:
    """Captures graphs that will be replayed on the stream that is current now."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.current_stream(device)
        # Torch hands out 32 streams of each priority in turn, and programs rarely ask for this one.
        self._side = torch.cuda.Stream(device, priority=-1)
        self._pool = torch.cuda.graph_pool_handle()

    def record(
        self, function: Callable[[], Result], *, shares_pool: bool, drawing: "Recorder | None"
    ) -> tuple[Graph, Result]:
        """Capture the work that `function` enqueues, without doing it. If this raises, drop the recorder.

        Graphs that share the pool overwrite each other's memory. `drawing` has the graphs that draw random numbers.
        """
        pool = self._pool if shares_pool else torch.cuda.graph_pool_handle()
        # A collection might destroy another graph, and so spoil the capture.
        with without_collection(), self._on_side_stream([self._stream, (drawing or self)._stream]):
            graph = _begin(pool)
            try:
                return graph, function()
            finally:
                self._end(graph, pool)

    @contextlib.contextmanager
    def _on_side_stream(self, streams: list[torch.cuda.Stream]) -> Iterator[None]:
        """Run on the capture stream, between the others' work. Torch 2.11 resets an RNG offset that replays read."""
        for stream in streams:
            self._side.wait_stream(stream)
        try:
            with torch.cuda.stream(self._side):
                yield
        finally:
            for stream in streams:
                stream.wait_stream(self._side)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _SPOILED.append(graph)
            # Torch 2.11 gives up before it tells the allocator and the generator that the capture is over.
            with contextlib.suppress(RuntimeError):
                _C._cuda_endAllocateToPool(self._device.index, pool)
                _C._cuda_releasePool(self._device.index, pool)
            trivial = _begin(torch.cuda.graph_pool_handle())
            torch.zeros(1, device=self._device)
            trivial.capture_end()
            raise


def _begin(pool: Any) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.inference_mode(False):  # The generator makes tensors here that every later replay writes.
        graph.capture_begin(pool, capture_error_mode="thread_local")
    return graph
