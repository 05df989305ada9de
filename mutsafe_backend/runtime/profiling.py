"""Names kernels in `torch.profiler`, at no cost while it is off."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from ..compat.profiler import named_range


def with_named_launches(run: FunctionType, names: Mapping[str, str]) -> FunctionType:
    """A copy of the launcher `run`, in which each global function in `names` runs inside a named profiler range."""
    launches = {variable: _in_range(name, run.__globals__[variable]) for variable, name in names.items()}
    return FunctionType(run.__code__, run.__globals__ | launches | {"run_named": None})


def _in_range(name: str, launch: Callable[..., int]) -> Callable[..., int]:
    def named(*arguments: Any) -> int:
        with named_range(name):
            return launch(*arguments)

    return named
