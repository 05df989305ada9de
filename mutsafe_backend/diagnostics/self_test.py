"""The self-test, which lists what this machine can run and audits each target on each device."""

import importlib
import os
import platform
import time

import torch
from torch import Tensor

from .. import __version__
from ..errors import MutsafeError, ToolchainError
from ..options import parse_options
from ..runtime import triton_devices
from ..runtime.cache import configured_directory
from ..runtime.toolchain import toolchain
from .audit import audit
from .formatting import counted, error_summary
from .record import recording


def self_test() -> bool:
    """Runs the self-test and prints each result. A target that the machine lacks is no failure."""
    compiler, no_compiler = _compiler()
    no_triton = triton_devices.obstacle(torch.device("cpu"))
    _show("mutsafe", __version__)
    _show("python", platform.python_version())
    _show("torch", torch.__version__)
    _show("triton", "not installed" if no_triton else importlib.import_module("triton").__version__)
    _show("C compiler", compiler)
    _show("kernel cache", str(configured_directory()))
    for name in sorted(name for name in os.environ if name.startswith("MUTSAFE_")):
        _show("environment", f"{name}={os.environ[name]}")
    trials = [("cpu", "aten", None), ("cpu", "c", no_compiler), ("cpu", "triton", no_triton)]
    for index in range(torch.cuda.device_count()):
        _show(f"cuda:{index}", torch.cuda.get_device_name(index))
        trials += [(f"cuda:{index}", "aten", None), (f"cuda:{index}", "triton", no_triton)]
    print()
    if problem := _setup_problem():
        _show("FAILED", problem)
        return False
    passed = True
    for device, target, lack in trials:
        is_fine, outcome = (True, f"unavailable: {lack}") if lack else _trial(device, target)
        _show(f"{target} on {device}", outcome)
        passed &= is_fine
    return passed


def _program(x: Tensor, weight: Tensor, cache: Tensor, position: Tensor) -> Tensor:
    """The test program: a write that overlaps its source, a scatter, a library call, and reductions."""
    x[1:] = x[:-1].clone()
    cache.index_copy_(0, position, x[:2] * 2)
    return torch.softmax(x @ weight, -1) * cache.sum(0)


def _trial(device: str, target: str) -> tuple[bool, str]:
    generator, start = torch.Generator().manual_seed(0), time.perf_counter()
    try:
        x, weight, cache = (torch.randn(rows, 16, generator=generator, device="cpu").to(device) for rows in (8, 16, 4))
        with recording() as compilations:
            check = audit(_program, target=target, strict=True, verify=False, dump_dir=None)
            verdict = check(x, weight.requires_grad_(), cache, torch.tensor([3, 1], device=device))
    except Exception as error:
        return False, f"FAILED: {error_summary(error)}"
    kernels = sum(len(compilation.launcher.kernel_sources) for compilation in compilations)
    if not verdict.ok:
        return False, f"FAILED: {verdict}"
    if target != "aten" and not kernels:
        return False, "FAILED: no kernel was generated"
    how = " in Triton's interpreter" * ((device, target) == ("cpu", "triton"))
    return True, f"ok ({counted(kernels, 'kernel')}{how}, {time.perf_counter() - start:.1f} s)"


def _setup_problem() -> str | None:
    if "mutsafe" not in torch.compiler.list_backends():
        return 'torch does not know backend="mutsafe"; install the package with pip, which registers it'
    try:
        parse_options(None, None)
    except MutsafeError as error:
        return str(error)
    return None


def _compiler() -> tuple[str, str | None]:
    try:
        return toolchain().compiler.command[0], None
    except ToolchainError as error:
        return "none", error.args[0]


def _show(label: str, text: str) -> None:
    print(f"{label:<16} {text}", flush=True)
