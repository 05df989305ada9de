"""Triton's compiler and driver, without the argument binding of its JIT. Importing this needs Triton."""

import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime.jit import JITFunction

VERSION = triton.__version__

_MORE_REGISTERS, _THREAD_REGISTERS, _MULTIPROCESSOR_REGISTERS = 16, 255, 1 << 16
_PARSING, _LOADING = threading.Lock(), threading.Lock()


class _Function(JITFunction):
    def parse(self) -> Any:
        with _PARSING:  # In Python 3.11, `ast.parse` can fail if another thread enters it during a collection.
            return super().parse()


# What a kernel's text runs in. `triton.jit` itself gives nothing to compile if TRITON_INTERPRET is set.
GLOBALS = {"triton": SimpleNamespace(jit=_Function), "tl": tl, "libdevice": libdevice}

_EAGER_ARITHMETIC = {
    "enable_fp_fusion": False,  # Eager rounds a product before it adds to it.
    "enable_reflect_ftz": False,  # Or libdevice flushes subnormal numbers to zero.
    "sanitize_overflow": False,  # Integers wrap, also where assertions are on.
}


def driver() -> Any:
    return triton.runtime.driver.active


def has_driver() -> bool:
    return any(backend.driver.is_active() for backend in triton.backends.backends.values())


def build(
    function: Any,
    target: Any,
    types: Sequence[str],
    divisors: Sequence[int],
    constants: Sequence[int | str],
    warps: int,
    asserts: bool,
) -> Any:
    names = function.arg_names
    signature = dict(zip(names, [*types, *["constexpr"] * len(constants)], strict=True))
    values = [tl.str_to_ty(constant, None) if isinstance(constant, str) else constant for constant in constants]
    attributes = {(n,): [["tt.divisibility", divisor]] for n, divisor in enumerate(divisors) if divisor > 1}
    source = ASTSource(function, signature, dict(zip(names[len(types) :], values)), attributes)
    options = {
        "num_warps": max(warps * 32 // target.warp_size, 1),  # As many threads where a warp has 64.
        "num_stages": 1,  # Loads go straight to registers.
        "debug": asserts,  # Or Triton silently drops assertions.
    } | _EAGER_ARITHMETIC
    binary = triton.compile(source, target=target, options=options)
    if target.backend != "cuda":
        return binary
    return _unspilled(binary, lambda limit: triton.compile(source, target=target, options=options | {"maxnreg": limit}))


def _unspilled(binary: Any, rebuild: Callable[[int], Any]) -> Any:
    """`binary`, or a rebuild with a higher register limit if that spills less.

    The assembler may spill a few registers to fit more programs on a multiprocessor.
    """
    try:
        registers, stack = registers_and_stack(binary)
    except (OSError, RuntimeError, IndexError, subprocess.CalledProcessError):
        return binary  # Not every build of Triton has the tool that tells.
    threads = 32 * binary.metadata.num_warps
    allowed = min(registers + _MORE_REGISTERS, _THREAD_REGISTERS, _MULTIPROCESSOR_REGISTERS // threads)
    if not stack or allowed <= registers:
        return binary
    roomier = rebuild(allowed)
    return roomier if registers_and_stack(roomier)[1] < stack else binary


def registers_and_stack(binary: Any) -> tuple[int, int]:
    """The registers and the bytes of stack of a thread of an NVIDIA binary. Spills go to the stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(binary.asm["cubin"])
        command = (triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name)
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return int(registers), int(stack)


def launcher_signature(types: Sequence[str], constants: Sequence[int | str]) -> tuple[Any, ...]:
    """The key under which kernels share one of Triton's launchers."""
    return *("*" if name.startswith("*") else name for name in types), len(constants)


def build_launcher(binary: Any) -> None:
    """Builds the binary's launcher into Triton's cache, ahead of `load`. Triton 3.6 runs a C compiler for that."""
    driver().launcher_cls(binary.src, binary.metadata)


def load(binary: Any, constants: Sequence[int | str]) -> Callable[[int, int, Sequence[Any]], None]:
    """Loads `binary` on the current device, and returns a function of a program count, a stream and the arguments."""
    with _LOADING:  # Another thread would get `run` while the function is still missing.
        run, knobs = binary.run, triton.knobs.runtime

    def start(programs: int, stream: int, args: Sequence[Any]) -> None:
        hook = knobs.launch_enter_hook
        if getattr(hook, "calls", hook):  # A profiler is listening, and wants the launch described.
            binary[programs, 1, 1](*args, *constants, stream=stream)
        else:
            run(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *args, *constants)

    return start
