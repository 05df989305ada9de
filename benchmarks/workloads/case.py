"""What a workload is, and how one step of it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

Scale = Literal["tiny", "cpu", "gpu"]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Setting:
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    scale: Scale = "cpu"

    def pick(self, *, tiny: _T, cpu: _T, gpu: _T) -> _T:
        return {"tiny": tiny, "cpu": cpu, "gpu": gpu}[self.scale]

    def randn(self, *sizes: int, grad: bool = False) -> Tensor:
        return torch.randn(sizes, device=self.device, dtype=self.dtype, requires_grad=grad)

    def rand(self, *sizes: int) -> Tensor:
        return torch.rand(sizes, device=self.device, dtype=self.dtype)

    def indices(self, limit: int, *sizes: int) -> Tensor:
        return torch.randint(limit, sizes, device=self.device)


@dataclass
class Case:
    function: Callable[..., Any]
    inputs: Sequence[Any]
    trained: Sequence[Tensor] = ()  # With any of these, a step also takes their gradients.
    updated: Sequence[Tensor] = ()  # What the function writes in place.
    least_bytes: int | None = None  # What a step must read and write at the least, if memory is its limit.
    takes_gradients: bool = False  # The function itself calls `autograd.grad`.
    _tangents: list[Tensor] = field(default_factory=list, init=False)

    def forward(self, function: Callable[..., Any]) -> list[Tensor]:
        """Run `function`, which may be a compiled form of the case's own."""
        with torch.set_grad_enabled(bool(self.trained)):
            result = function(*self.inputs)
        return [] if result is None else list(result) if isinstance(result, tuple | list) else [result]

    def step(self, function: Callable[..., Any]) -> list[Tensor]:
        """Forward and backward. Returns everything that can be compared."""
        results = self.forward(function)
        if self.trained:
            if not self._tangents:
                self._tangents = [torch.linspace(-1, 2, each.numel()).to(each).view(each.shape) for each in results]
            results += torch.autograd.grad(results, self.trained, self._tangents)
        return [*results, *self.updated]


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    build: Callable[[Setting], Case]

    def case(self, setting: Setting) -> Case:
        """Every call gives equal tensors, in memory of their own."""
        torch.manual_seed(0)
        return self.build(setting)
