"""The Triton emitter.

`printer` writes a schedule's text. `kernel` picks a schedule and a variant for the sizes and addresses of a call,
and `batch` launches.
"""

from collections import defaultdict
from collections.abc import Sequence

from ...runtime.triton_devices import Device, Variant, device_for
from ...schedule.offsets import share_offsets
from ...schedule.rewriting import Trace
from ..emitter import Batch, Built
from .batch import BatchLauncher
from .kernel import TritonKernel


def emit(batches: Sequence[Batch], *, autotune: bool = False, trace: Trace | None = None) -> list[Built]:
    shared = share_offsets(kernel for batch in batches for kernel in batch)
    built = []
    expected: defaultdict[Device, list[Variant]] = defaultdict(list)
    for batch in batches:
        device = device_for(batch[0].device)
        kernels = [TritonKernel(kernel, shared[kernel], device, trace) for kernel in batch]
        launcher = BatchLauncher(kernels, autotune)
        expected[device] += launcher.expected()
        built.append(Built([kernel.expected.variant.text for kernel in kernels], launcher))
    for device, variants in expected.items():
        device.prepare(variants)
    return built
