"""The Triton emitter.

`nest` folds a kernel's loops onto the axes of a block, `blocks` sizes the block, and `source` writes
the text for one of the `sweeps`. `kernel` puts these together for the sizes and addresses of a call, and
`batch` launches.
"""

from collections import defaultdict
from collections.abc import Sequence

from ...runtime.triton_devices import Device, Variant, device_for
from ..emitter import Batch, Built
from .batch import BatchLauncher
from .kernel import TritonKernel


def emit(batches: Sequence[Batch], *, autotune: bool = False) -> list[Built]:
    built = []
    expected: defaultdict[Device, list[Variant]] = defaultdict(list)
    for batch in batches:
        device = device_for(batch[0].device)
        kernels = [TritonKernel(kernel, device) for kernel in batch]
        launcher = BatchLauncher(kernels, device, autotune=autotune)
        expected[device] += launcher.expected()
        built.append(Built([kernel.expected.variant.text for kernel in kernels], launcher))
    for device, variants in expected.items():
        device.prepare(variants)
    return built
