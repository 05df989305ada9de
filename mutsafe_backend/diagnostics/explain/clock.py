"""A clock that waits for devices, and the bandwidth of their memory."""

import functools
import time
from collections.abc import Iterable

import torch

_PROBE_BYTES = 1 << 28  # More than a cache holds.


def synchronized_clock(devices: Iterable[torch.device]) -> float:
    """The time in seconds, once these devices have finished their work."""
    for device in devices:
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)
    return time.perf_counter()


@functools.cache
def copy_bandwidth(device: torch.device, threads: int) -> float:
    """Bytes read and written in a second by the quickest of a few large copies, when torch has so many threads."""
    source, target = (torch.ones(_PROBE_BYTES, dtype=torch.uint8, device=device) for _ in range(2))

    def seconds() -> float:
        began = synchronized_clock([device])
        target.copy_(source)
        return synchronized_clock([device]) - began

    return 2 * _PROBE_BYTES / min(seconds() for _ in range(5))
