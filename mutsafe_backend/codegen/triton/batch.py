"""Launching the kernels of a batch."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...runtime.triton_devices import Device, Gpu, Variant
from .kernel import Geometry, TritonKernel
from .sharing import Work, shared_launches
from .tuning import Tuner


class BatchLauncher:
    def __init__(self, kernels: Sequence[TritonKernel], device: Device, *, autotune: bool) -> None:
        self.kernels, self.device = kernels, device
        # Kernels that may share a launch need the same blocks, so they keep the heuristic's.
        sharers = Counter(kernel.expected().variant for kernel in kernels)
        self._tuners = {
            kernel: Tuner(kernel, device)
            for kernel in kernels
            if autotune and isinstance(device, Gpu) and sharers[kernel.expected().variant] == 1
        }

    def __call__(self, *args: Any) -> int:
        if len(self.kernels) == 1:
            geometry, arguments = self._bind(self.kernels[0], args)
            return self.device.launch(geometry.variant, geometry.programs, arguments) if geometry.programs else 0
        for launch in _launches(self._bind_all(args)):
            self.device.launch(*launch)
        return 0  # A kernel with checks is alone in its batch.

    def expected(self) -> list[Variant]:
        """What a call with the traced sizes and aligned tensors launches."""
        return [variant for variant, _, _ in _launches((kernel.expected(), []) for kernel in self.kernels)]

    def _bind(self, kernel: TritonKernel, args: Sequence[Any]) -> tuple[Geometry, list[Any]]:
        tuner = self._tuners.get(kernel)
        return kernel.bind(args, tuner.blocks_for(args) if tuner else None)

    def _bind_all(self, args: Sequence[Any]) -> Iterator[tuple[Geometry, list[Any]]]:
        start = 0
        for kernel in self.kernels:
            yield self._bind(kernel, args[start : start + kernel.arity])
            start += kernel.arity


def _launches(bound: Iterable[tuple[Geometry, list[Any]]]) -> Iterator[tuple[Variant, int, list[Any]]]:
    groups: defaultdict[Variant, list[Work]] = defaultdict(list)
    for geometry, arguments in bound:
        if geometry.programs:
            groups[geometry.variant].append((geometry.programs, arguments))
    for variant, work in groups.items():
        yield from shared_launches(variant, work)
