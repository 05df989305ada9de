"""Choosing a kernel's blocks by timing a few."""

from collections.abc import Sequence
from typing import Any

import torch

from ...runtime import cache
from ...runtime.triton_devices import Gpu
from ...schedule.gpu.blocks import VECTOR_BYTES, Blocks, alternatives, choose
from .kernel import TritonKernel


class Tuner:
    """Times a kernel once for all sizes that lie between the same powers of two, and keeps the winner on disk."""

    def __init__(self, kernel: TritonKernel, gpu: Gpu) -> None:
        self._kernel, self._gpu = kernel, gpu
        self._winners: dict[tuple[int, int], Blocks] = {}

    def must_wait(self) -> bool:
        """Whether timing must be put off: it waits for the GPU, which a stream may not do during a capture."""
        return self._gpu.is_capturing()

    def blocks_for(self, args: Sequence[Any]) -> Blocks | None:
        """The fastest blocks for a call, or None to leave the choice to the heuristic."""
        kernel = self._kernel
        rows, columns = kernel.extents(args[kernel.symbols])
        scale = (rows - 1).bit_length(), (columns - 1).bit_length()
        if scale not in self._winners and rows and columns and not self.must_wait():
            candidates = alternatives(kernel.nest, choose(kernel.nest, rows, columns))
            ingredients = kernel.geometry_for(args).variant, scale, candidates
            entry = cache.entry_name(*map(repr, ingredients), self._gpu.description())
            try:
                kept = cache.binary(f"{entry}.tuned", lambda: bytes([self._fastest(candidates, args)]))
                self._winners[scale] = candidates[kept.read_bytes()[0]]
            except torch.OutOfMemoryError:  # There is no room for trials, but there may be for the program.
                self._winners[scale] = candidates[0]
        return self._winners.get(scale)

    def _fastest(self, candidates: Sequence[Blocks], args: Sequence[Any]) -> int:
        # Trials load the caller's data and store to scratch memory, so even an update in place changes nothing.
        kernel = self._kernel.kernel
        trial = list(args)
        for store in kernel.stores:
            position = kernel.values.index(store.result)
            trial[position] = _scratch_like(args[position])
        addressed = [item.data_ptr() if isinstance(item, torch.Tensor) else item for item in trial]
        geometries = [self._kernel.geometry_for(trial, blocks) for blocks in candidates]
        self._gpu.prepare(geometry.variant for geometry in geometries)
        times = [self._gpu.time(g.variant, g.programs, self._kernel.arguments(g, addressed)) for g in geometries]
        return times.index(min(times))


def _scratch_like(tensor: torch.Tensor) -> torch.Tensor:
    """As much memory as lies from `tensor`'s first element on, aligned as that is."""
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
    misalignment = tensor.data_ptr() % VECTOR_BYTES
    return torch.empty(size + misalignment, dtype=torch.uint8, device=tensor.device)[misalignment:]
