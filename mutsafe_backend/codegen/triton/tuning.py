"""Choosing a kernel's blocks by timing a few."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...runtime import cache
from ...runtime.triton_devices import Gpu
from .blocks import VECTOR_BYTES, Blocks, alternatives, choose
from .kernel import REMEMBERED_SIZES, TritonKernel


class Tuner:
    """Times a kernel once for all sizes that lie between the same powers of two, and keeps the winner on disk."""

    def __init__(self, kernel: TritonKernel, gpu: Gpu) -> None:
        self._kernel, self._gpu = kernel, gpu
        self._extents = functools.lru_cache(REMEMBERED_SIZES)(kernel.extents)
        self._winners: dict[tuple[int, int], Blocks] = {}

    def blocks_for(self, args: Sequence[Any]) -> Blocks | None:
        """None leaves the choice to the heuristic."""
        rows, columns = self._extents(self._kernel.symbols_in(args))
        scale = (rows - 1).bit_length(), (columns - 1).bit_length()
        # Timing waits for the GPU, which a stream may not do while a graph is captured from it.
        if scale not in self._winners and rows and columns and not self._gpu.is_capturing():
            candidates = alternatives(self._kernel.nest, choose(self._kernel.nest, rows, columns))
            variant = self._kernel.bind(args)[0].variant
            entry = cache.entry_name(*map(repr, (variant, scale, candidates)), self._gpu.description())
            try:
                winner = cache.binary(f"{entry}.tuned", lambda: bytes([self._fastest(candidates, args)])).read_bytes()[
                    0
                ]
            except torch.OutOfMemoryError:  # There is no room for trials, but there may be for the program.
                winner = 0
            self._winners[scale] = candidates[winner]
        return self._winners.get(scale)

    def _fastest(self, candidates: Sequence[Blocks], args: Sequence[Any]) -> int:
        # Trials load the caller's data and store to scratch memory, so even an update in place changes nothing.
        kernel = self._kernel.kernel
        trial = list(args)
        for store in kernel.stores:
            position = kernel.values.index(store.result)
            trial[position] = _scratch_like(args[position])
        bound = [self._kernel.bind(trial, blocks) for blocks in candidates]
        self._gpu.prepare(geometry.variant for geometry, _ in bound)
        times = [self._gpu.time(geometry.variant, geometry.programs, arguments) for geometry, arguments in bound]
        return times.index(min(times))


def _scratch_like(tensor: torch.Tensor) -> torch.Tensor:
    """As much memory as lies from `tensor`'s first element on, aligned as that is."""
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
    misalignment = tensor.data_ptr() % VECTOR_BYTES
    return torch.empty(size + misalignment, dtype=torch.uint8, device=tensor.device)[misalignment:]
