"""The system's C compiler, and the libraries that it builds."""

import contextlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..errors import ToolchainError
from . import cache, native
from .libraries import Library

# No fast-math and no contraction: every operation rounds as it does in eager.
_REQUIRED: tuple[str, ...] = ("-O2", "-fopenmp-simd", "-fno-fast-math", "-ffp-contract=off")
_REQUIRED += ("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math")
# These follow the user's own words, so `CC` may name a C++ compiler, or one that hides symbols.
_REQUIRED += ("-xc", "-std=gnu11", "-fvisibility=default", "-fPIC", "-shared", "-pipe", "-w")
# Kept apart, sine and cosine have vector forms; fused into sincos they have none.
_REQUIRED += tuple(f"-fno-builtin-{name}" for name in ("sin", "cos", "sinf", "cosf"))
# These passes turn selects into branches, after which GCC cannot vectorise a loop.
_GCC: tuple[str, ...] = ("-fno-tree-sink", "-fno-thread-jumps", "-fno-tree-pre", "-fvect-cost-model=dynamic")
_GCC += ("--param=iv-max-considered-uses=24",)  # Choosing the pointers of a loop with more addresses takes seconds.
_NATIVE = ("-march=native", "-mprefer-vector-width=512") if platform.machine() == "x86_64" else ("-mcpu=native",)
_TUNINGS = ((*_NATIVE, *_GCC), _NATIVE, ())


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str  # Names the compiler and the processor, so that a shared cache never serves the wrong code.

    def build(self, source: str) -> Path:
        """The path of the shared library for `source`, which is compiled unless the cache has it."""
        return cache.binary(f"{cache.entry_name(self.identity, *self.command, source)}.so", lambda: self._run(source))

    def load(self, source: str) -> Library:
        path = self.build(source)
        try:
            return Library(path)
        except OSError as error:
            raise ToolchainError(f"cannot load what the C compiler {self.command[0]} built: {error}") from error

    def _run(self, source: str) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="mutsafe_") as folder:
                text, library = Path(folder, "kernels.c"), Path(folder, "kernels.so")
                text.write_text(source, "utf-8")
                command = [*self.command, str(text), "-o", str(library), "-lm"]
                done = subprocess.run(
                    command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
                )
                if done.returncode == 0:
                    return library.read_bytes()
        except OSError as error:
            raise ToolchainError(f"cannot run the C compiler {self.command[0]}: {error}") from error
        raise ToolchainError(f"the C compiler {self.command[0]} exited with {done.returncode}: {done.stderr[-2000:]}")


@dataclass(frozen=True)
class Toolchain:
    compiler: Compiler
    runtime: native.Runtime


_probed: dict[tuple[str | None, str | None], Toolchain | str] = {}


def toolchain() -> Toolchain:
    """The compiler that `CC` and `PATH` select, and the runtime that it built. Raises ToolchainError if none works."""
    settings = os.environ.get("CC"), os.environ.get("PATH")
    found = _probed.get(settings) or _probed.setdefault(settings, _probe(*settings))
    if isinstance(found, str):
        raise ToolchainError(found)
    return found


def native_runtime(*, may_compile: bool) -> native.Runtime | None:
    """The C runtime, if it has been built, or can be and `may_compile` is set."""
    if may_compile:
        with contextlib.suppress(ToolchainError):
            return toolchain().runtime
    built = (found.runtime for found in list(_probed.values()) if isinstance(found, Toolchain))
    return next(built, None) or native.unpickled_runtime()


def _probe(chosen: str | None, search_path: str | None) -> Toolchain | str:
    """Finds the first compiler and flags that build the runtime, or else says why there is none.

    With a warm cache that runs no compiler.
    """
    if sys.platform == "win32":
        return "C kernels cannot be built on Windows"
    try:
        candidates = (
            [[chosen] if shutil.which(chosen) else shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
        )
    except ValueError as error:
        return f"cannot read CC={chosen!r}: {error}"
    problem = f"the C compiler CC={chosen!r} was not found" if chosen else "none of cc, gcc and clang is on the PATH"
    for words in candidates:
        if not words or not (program := shutil.which(words[0], path=search_path)):
            continue
        status = os.stat(program)
        identity = repr((os.path.realpath(program), status.st_size, status.st_mtime_ns, processor()))
        for tuning in _TUNINGS:
            compiler = Compiler((program, *words[1:], *_REQUIRED, *tuning), identity)
            try:
                return Toolchain(compiler, native.Runtime(compiler.load(native.source())))
            except ToolchainError as error:
                problem = error.args[0]
    return problem


def processor() -> list[str]:
    """What tells this machine from one that cannot run its kernels."""
    try:
        with open("/proc/cpuinfo") as lines:
            first = iter(lines.readline, "\n")
            found = [
                line for _, line in zip(range(64), first) if line.startswith(("flags", "Features", "model", "CPU part"))
            ]
    except OSError:
        found = [platform.node()]  # With no way to tell processors apart, no two machines share code.
    return [platform.machine(), *platform.libc_ver(), *found]
