"""Names kernels in `torch.profiler`."""

from collections.abc import Callable
from typing import Any

from ..compat.profiler import named_range


def in_named_range(name: str, launch: Callable[..., int]) -> Callable[..., int]:
    def named(*arguments: Any) -> int:
        with named_range(name):
            return launch(*arguments)

    return named
