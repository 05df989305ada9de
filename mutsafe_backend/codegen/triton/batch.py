"""Launching the kernels of a batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...runtime.triton_devices import Device, Variant
from .kernel import Geometry, TritonKernel
from .sharing import Work, shared_launches


class BatchLauncher:
    def __init__(self, kernels: Sequence[TritonKernel], device: Device) -> None:
        self.kernels, self.device = kernels, device

    def __call__(self, *args: Any) -> int:
        if len(self.kernels) == 1:
            geometry, arguments = self.kernels[0].bind(args)
            return self.device.launch(geometry.variant, geometry.programs, arguments) if geometry.programs else 0
        for launch in _launches(self._bind(args)):
            self.device.launch(*launch)
        return 0  # A kernel with checks is alone in its batch.

    def expected(self) -> list[Variant]:
        """What a call with the traced sizes and aligned tensors launches."""
        return [variant for variant, _, _ in _launches((kernel.expected(), []) for kernel in self.kernels)]

    def _bind(self, args: Sequence[Any]) -> Iterator[tuple[Geometry, list[Any]]]:
        start = 0
        for kernel in self.kernels:
            yield kernel.bind(args[start : start + kernel.arity])
            start += kernel.arity


def _launches(bound: Iterable[tuple[Geometry, list[Any]]]) -> Iterator[tuple[Variant, int, list[Any]]]:
    groups: defaultdict[Variant, list[Work]] = defaultdict(list)
    for geometry, arguments in bound:
        if geometry.programs:
            groups[geometry.variant].append((geometry.programs, arguments))
    for variant, work in groups.items():
        yield from shared_launches(variant, work)
