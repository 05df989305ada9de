"""Launching the kernels of a batch.

Which launches a call needs depends only on its sizes and on which of its tensors are aligned. That
is worked out once, and later calls only pick their arguments.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...runtime.picker import Picker, picker
from ...runtime.triton_devices import Gpu, Run, Variant
from ...schedule.gpu.blocks import VECTOR_BYTES
from .kernel import Geometry, TritonKernel
from .sharing import Work, shared_launches
from .tuning import Tuner

_REMEMBERED_CALLS = 256


class _Place(NamedTuple):
    """Where an argument is found in a call's pool: its tensors' addresses, all its arguments, its integers."""

    position: int


class _Launches(NamedTuple):
    launches: list[tuple[Run, int, Picker]]
    integers: list[int]


class BatchLauncher:
    def __init__(self, kernels: Sequence[TritonKernel], autotune: bool) -> None:
        device = kernels[0].device
        self.kernels, self._device, self._autotune = kernels, device, autotune
        ends = list(itertools.accumulate(kernel.arity for kernel in kernels))
        self._spans = [slice(end - kernel.arity, end) for kernel, end in zip(kernels, ends)]
        positions = [(kernel, range(ends[-1])[span]) for kernel, span in zip(kernels, self._spans)]
        tensors = [own[n] for kernel, own in positions for n in kernel.tensors]
        self._tensors = picker(tensors)
        self._symbols = picker([n for kernel, own in positions for n in own[kernel.symbols]])
        addresses = {position: n for n, position in enumerate(tensors)}
        self._places = [_Place(addresses.get(n, len(tensors) + n)) for n in range(ends[-1])]
        self._first_integer = len(tensors) + ends[-1]
        self._remembered: dict[object, _Launches] = {}
        # Kernels that may share a launch need the same blocks, so they keep the heuristic's.
        sharers = Counter(kernel.expected.variant for kernel in kernels)
        self._tuners = {
            kernel: Tuner(kernel, device)
            for kernel in kernels
            if autotune and isinstance(device, Gpu) and sharers[kernel.expected.variant] == 1
        }

    def __call__(self, *args: Any) -> int:
        addresses = [tensor.data_ptr() for tensor in self._tensors(args)]
        is_aligned = math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
        key = self._symbols(args), is_aligned or tuple([not address % VECTOR_BYTES for address in addresses])
        launches, integers = self._remembered.get(key) or self._work_out(key, args)
        pool, failed = (*addresses, *args, *integers), 0
        for run, programs, pick in launches:
            failed |= run(programs, pick(pool))
        return failed

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchLauncher, (self.kernels, self._autotune)

    def expected(self) -> list[Variant]:
        """What a call with the traced sizes and aligned tensors launches."""
        return [variant for variant, _, _ in self._launches(kernel.expected for kernel in self.kernels)]

    def _work_out(self, key: object, args: Sequence[Any]) -> _Launches:
        launches = self._launches(self._geometry(kernel, args[span]) for kernel, span in zip(self.kernels, self._spans))
        self._device.prepare(variant for variant, _, _ in launches)
        integers = list({item for _, _, arguments in launches for item in arguments if isinstance(item, int)})
        places = {integer: _Place(self._first_integer + n) for n, integer in enumerate(integers)}
        runs = [
            (self._device.runner(variant), programs, picker([places.get(item, item).position for item in arguments]))
            for variant, programs, arguments in launches
        ]
        found = _Launches(runs, integers)
        if not any(tuner.must_wait() for tuner in self._tuners.values()):
            if len(self._remembered) >= _REMEMBERED_CALLS:
                self._remembered.clear()
            self._remembered[key] = found
        return found

    def _geometry(self, kernel: TritonKernel, args: Sequence[Any]) -> Geometry:
        tuner = self._tuners.get(kernel)
        return kernel.geometry_for(args, tuner.blocks_for(args) if tuner else None)

    def _launches(self, geometries: Iterable[Geometry]) -> list[tuple[Variant, int, list[Any]]]:
        groups: defaultdict[Variant, list[Work]] = defaultdict(list)
        for kernel, span, geometry in zip(self.kernels, self._spans, geometries):
            if geometry.programs:
                groups[geometry.variant].append((geometry.programs, kernel.arguments(geometry, self._places[span])))
        return [launch for variant, work in groups.items() for launch in shared_launches(variant, work)]
