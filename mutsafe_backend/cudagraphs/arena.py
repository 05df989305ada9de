"""The captures of one GPU, and the bounds on them.

Graphs that are replayed on one stream share a memory pool, since nothing in it outlives a call. A graph that lends
its outputs has a pool to itself. Captures are only ever dropped all together: cuBLAS's workspace lies in the pool of
whichever graph needed it first, and later graphs go on using it.
"""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..compat import cuda_graphs
from ..compat.tensor_state import storage_key
from .capture import Capture, Record

MOST_CAPTURES, MOST_OF_ONE_GRAPH = 512, 32
SHARE_OF_MEMORY = 0.25  # No capture is added to so much, and none may take so much alone.
PATIENCE = 1000  # Refusals after which a full arena is cleared, if any of its captures went unused meanwhile.

_arenas: weakref.WeakValueDictionary[torch.device, "Arena"] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def arena_of(device: torch.device) -> "Arena":
    """The device's arena, which lasts for as long as some compiled function holds it."""
    with _lock:
        return _arenas.setdefault(device, Arena(device))


class Arena:
    """The captures of one GPU, and their shared memory pool.

    Hold `lock` while using it, and until a replay's results have been copied out of the pool.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        self._device = device
        self._captures: dict[Hashable, list[Capture]] = {}
        self._recorders: dict[int, cuda_graphs.Recorder] = {}
        self._counts = Counter[Hashable]()
        self._used: set[Capture] = set()
        self._lent: set[int | None] = set()
        self._bytes = self._refusals = 0
        self._drawing_stream: int | None = None

    def idle_capture(self, key: Hashable) -> Capture | None:
        for capture in self._captures.get(key, ()):
            if capture.is_idle() and capture.draws_as_eager():
                self._used.add(capture)
                return capture
        return None

    def is_lent(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._lent

    def may_draw_on(self, stream: int) -> bool:
        """Whether graphs on `stream` may draw random numbers.

        In torch 2.11 all graphs read one random offset on the GPU, so those that draw must share a stream.
        """
        if self._drawing_stream is None:
            self._drawing_stream = stream
        return stream == self._drawing_stream

    def has_room(self, owner: Hashable) -> bool:
        """Whether the compiled graph `owner` may add a capture."""
        count = self._counts.total()
        if count < MOST_CAPTURES and self._counts[owner] < MOST_OF_ONE_GRAPH and self._bytes < self._most_bytes:
            return True
        self._refusals += 1
        if self._refusals == 1:
            self._used.clear()
        elif self._refusals >= PATIENCE:
            self._refusals = 0
            if len(self._used) < count:
                self._clear()
        return False

    def add(self, owner: Hashable, key: Hashable, make: Callable[[Record], Capture], *, lends: bool) -> Capture:
        """Keep what `make` captures. Raises `torch.OutOfMemoryError` if it is too large, and whatever `make` raises."""
        stream = cuda_graphs.current_stream(self._device)
        if stream not in self._recorders:
            self._recorders[stream] = cuda_graphs.Recorder(self._device)
        drawing = None if self._drawing_stream is None else self._recorders.get(self._drawing_stream)
        before = cuda_graphs.reserved_bytes(self._device)
        try:
            capture = make(functools.partial(self._recorders[stream].record, shares_pool=not lends, drawing=drawing))
            size = max(cuda_graphs.reserved_bytes(self._device) - before, capture.staged_bytes)
            if size > self._most_bytes:
                raise torch.OutOfMemoryError(f"a capture would hold {size >> 20} MiB")
        except BaseException:
            self._clear()
            raise
        self._captures.setdefault(key, []).append(capture)
        self._counts[owner] += 1
        self._bytes += size
        self._used.add(capture)
        self._lent.update(map(storage_key, capture.lent))
        return capture

    @functools.cached_property
    def _most_bytes(self) -> float:
        return SHARE_OF_MEMORY * cuda_graphs.total_bytes(self._device)

    def _clear(self) -> None:
        """Drops all captures. Tensors that are still lent stay valid, since they hold their storages."""
        for table in (self._captures, self._recorders, self._counts, self._used, self._lent):
            table.clear()
        self._bytes = 0
        cuda_graphs.release_unused_pools()
