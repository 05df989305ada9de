"""Which emitter and which machine model serve which device."""

import dataclasses
import functools
from typing import Any, Literal

import torch

from ..errors import ToolchainError, warn
from ..machine import CPU, GPU, Machine
from ..options import Options
from ..runtime import triton_devices
from ..runtime.toolchain import processor, toolchain
from ..schedule.rewriting import Trace
from . import c
from .emitter import Emitter

_WITH_ONEDNN = dataclasses.replace(CPU, prefers_onednn=True)


class Targets:
    """The emitters that the options allow. `trace` is shown the schedules that they print."""

    def __init__(self, options: Options, trace: Trace | None = None) -> None:
        self._options, self._trace = options, trace
        self.problems: list[str] = []  # Why a device that was asked about has no emitter.
        self.choose, self.machine = functools.cache(self._choose), functools.cache(self._machine)

    def _choose(self, device: torch.device) -> Literal["c", "triton"] | None:
        """The device's emitter, or None to leave its tensors to ATen."""
        target = self._options.target
        if (device.type == "cuda" and target in ("auto", "triton")) or (device.type == "cpu" and target == "triton"):
            return "triton" if self._is_usable("triton", triton_devices.obstacle(device)) else None
        if device.type == "cpu" and target in ("auto", "c"):
            return "c" if self._is_usable("c", _missing_compiler()) else None
        if device.type not in ("cpu", "cuda", "meta") and target != "aten":
            self._is_usable(target, f"there are none for {device.type} devices")
        return None

    def _is_usable(self, target: str, problem: str | None) -> bool:
        if problem and self._options.strict and self._options.target == target != "auto":
            raise ToolchainError(f"target={target!r} cannot be used: {problem}")
        if problem:
            self.problems.append(problem)
            _warn_once(problem)
        return not problem

    def _machine(self, device: torch.device) -> Machine:
        emitter = self.choose(device)
        return GPU if emitter == "triton" else _WITH_ONEDNN if emitter == "c" and _prefers_onednn() else CPU

    def emitter(self, device: torch.device) -> Emitter:
        if self.choose(device) == "c":
            return functools.partial(c.emit, trace=self._trace)
        from . import triton  # Importing Triton takes a while, and it may not be installed.

        return functools.partial(triton.emit, autotune=self._options.autotune, trace=self._trace)


def _prefers_onednn() -> bool:
    """MKL does not use AVX-512 on AMD's processors, and oneDNN does."""
    mkldnn: Any = torch.backends.mkldnn
    is_allowed = mkldnn.is_available() and mkldnn.enabled and mkldnn.matmul.fp32_precision in ("none", "ieee")
    return is_allowed and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in str(processor())


def _missing_compiler() -> str | None:
    try:
        toolchain()
    except ToolchainError as error:
        return str(error.args[0])
    return None


@functools.cache
def _warn_once(problem: str) -> None:
    warn(f"running on ATen, without generated kernels: {problem}")
