"""All that compiling a graph reads beside the graph and its inputs: versions, the machine and ambient settings."""

import functools
import hashlib
import importlib.util
import operator
import sys
from pathlib import Path
from typing import Any

import sympy
import torch
import torch.backends.opt_einsum

from ..compat.autograd import autocast_types
from ..options import Options
from ..runtime.toolchain import processor

_BACKEND_FLAGS = operator.attrgetter(
    *("fp32_precision", "cuda.matmul.fp32_precision", "quantized.engine"),
    *(f"cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic")),
    *(f"cudnn.{name}.fp32_precision" for name in ("conv", "rnn")),
    *(f"mkldnn.{name}" for name in ("enabled", "deterministic")),
    *(f"mkldnn.{name}.fp32_precision" for name in ("matmul", "conv", "rnn")),
)


def platform(options: Options) -> list[Any]:
    """The code that compiles a graph, and the machine that runs it."""
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0))
    kinds = [(each.name, each.major, each.minor, each.multi_processor_count) for each in gpus]
    has_triton = (kinds or options.target == "triton") and importlib.util.find_spec("triton")
    triton = importlib.import_module("triton").__version__ if has_triton else None
    versions = source_digest(), str(torch.__version__), torch.version.git_version, sympy.__version__, triton
    return [*versions, sys.version_info[:2], processor(), torch.backends.cpu.get_cpu_capability(), kinds]


def global_settings() -> list[Any]:
    """The settings that all threads share. Backward is compiled under those that hold when it runs."""
    return [
        _BACKEND_FLAGS(torch.backends),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        torch.get_num_threads() > 1,  # ATen then picks other convolutions, whose results have other layouts.
    ]


def modes() -> list[Any]:
    """The modes of this thread, and the switches of operators that are written in Python."""
    einsum: Any = torch.backends.opt_einsum
    switches = einsum.enabled, einsum.strategy, torch.backends.mha.get_fastpath_enabled(), torch.is_anomaly_enabled()
    return [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_types(), *switches]


@functools.cache
def source_digest() -> str:
    """A digest of this package's source, since a checkout changes without a new version number."""
    root = Path(__file__).parents[1]
    files = sorted(path for path in root.rglob("*") if path.suffix in (".py", ".c", ".h"))
    contents = [(path.relative_to(root).as_posix(), hashlib.sha256(path.read_bytes()).digest()) for path in files]
    return hashlib.sha256(repr(contents).encode()).hexdigest()
