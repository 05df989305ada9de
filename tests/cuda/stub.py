"""Runs a command on a stub H100: python -m tests.cuda.stub python script.py

Torch's CUDA host code and Triton's launcher are real, and kernels do nothing. So shapes, strides, dtypes, errors
raised on the host and the counts of launches mean something. Values do not.
"""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_TORCH_LIBRARIES = ("torch_cuda", "c10_cuda", "torch_python", "torch_cpu")
# These come from the real libraries, where they need no GPU.
_WORKING = re.compile("ErrorString|ErrorName|LtGetVersion")


class Counts(ctypes.Structure):
    """What has been asked of the GPU. Work inside a capture counts as `captured` alone."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("aten", "triton", "library", "copies", "replays", "captured", "captures", "spoiled", "syncs")
    )

    @property
    def launches(self):
        """Of kernels and copies, outside any graph."""
        return self.aten + self.triton + self.library + self.copies

    def __repr__(self):
        return ", ".join(f"{getattr(self, name)} {name}" for name, _ in self._fields_)


def is_active():
    """Whether this process runs on the stub."""
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "stub_counts")


@contextlib.contextmanager
def counting():
    """Gives the counts for the block, once that has ended."""
    total = Counts.in_dll(ctypes.CDLL(None), "stub_counts")
    before, counts = Counts.from_buffer_copy(total), Counts()
    yield counts
    for name, _ in Counts._fields_:
        setattr(counts, name, getattr(total, name) - getattr(before, name))


def obstacle():
    """Why the stub cannot be built here, if it cannot."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the stub CUDA library is for Linux on x86-64"
    if not (importlib.util.find_spec("triton") and (_site() / "nvidia/cu13/include/driver_types.h").exists()):
        return "the stub CUDA library needs Triton and a build of torch for CUDA 13"
    return None


@contextlib.contextmanager
def environment():
    """Builds the stub, and gives the variables under which a new process loads it in place of CUDA."""
    with tempfile.TemporaryDirectory(prefix="cuda-stub-") as folder:
        library = _build(Path(folder))
        yield os.environ | {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": folder, "TRITON_LIBCUDA_PATH": folder}


def _site():
    return Path(importlib.util.find_spec("torch").origin).parents[1]


def _build(folder):
    site, written, library = _site(), folder / "stub.o", folder / "libcuda.so.1"
    headers = site / "triton/backends/nvidia/include"
    major, minor, patch = map(int, importlib.metadata.version("nvidia-cudnn-cu13").split(".")[:3])
    flags = [f"-I{site}/nvidia/cu13/include", f"-I{headers}", f"-DCUDNN_VERSION={major * 10000 + minor * 100 + patch}"]
    _output("gcc", "-fPIC", "-c", *flags, Path(__file__).with_suffix(".c"), "-o", written)

    imported = _output("nm", "-D", "--undefined-only", *(site / f"torch/lib/lib{n}.so" for n in _TORCH_LIBRARIES))
    names = set(re.findall(r" ((?:__cuda|cuda[A-Z]|cublas|cudnn[A-Z])\w+)", imported))
    for name in re.findall(r"CUDAAPI (cu\w+)", (headers / "cuda.h").read_text()):
        names |= {name, f"{name}_v2"}
    names -= set(_output("nm", "--defined-only", written).split())
    aliases = (f'int {name}(void) __attribute__((alias("succeed")));' for name in names if not _WORKING.search(name))
    (rest := folder / "rest.c").write_text("\n".join(["static int succeed(void) { return 0; }", *aliases]))
    _output("gcc", "-fPIC", "-shared", written, rest, "-o", library, f"-Wl,-soname,{library.name}", "-ldl")
    return library


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    if problem := (obstacle() if sys.argv[1:] else __doc__):
        sys.exit(problem)
    with environment() as variables:
        status = subprocess.call(sys.argv[1:], env=variables)
    sys.exit(status if status >= 0 else 128 - status)
