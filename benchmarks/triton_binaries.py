"""What a compiled Triton kernel says about itself: its registers, its spills and the width of its accesses."""

import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from mutsafe_backend.codegen.triton.kernel import TritonKernel
from mutsafe_backend.compat.triton_compiler import registers_and_stack
from mutsafe_backend.ir.index import by_varying_part, hint, leaves_of, stride_along
from mutsafe_backend.ir.statements import Partial, Update
from mutsafe_backend.ir.values import Value
from mutsafe_backend.runtime.triton_devices import Variant, compile_for
from mutsafe_backend.schedule.gpu.blocks import VECTOR_BYTES
from mutsafe_backend.schedule.gpu.nest import Access, accesses

_PTX_ACCESS = re.compile(r"\b(?:ld|st)\.global(?:\.[\w:]+)*?(?:\.v(\d))?\.[bufs](\d+)\s")
_AMD_ACCESS = re.compile(r"\b(?:global|buffer|flat)_(?:load|store)_[us]?(byte|short|dword)(?:x(\d))?")
_AMD_BITS = {"byte": 8, "short": 16, "dword": 32}


@dataclass(frozen=True)
class Facts:
    registers: int
    spilled_bytes: int
    width: int | None  # In bits, of the narrowest access to memory that is contiguous and aligned, if any is.


def target_named(name: str) -> Any:
    """The target for an architecture such as "sm_90" or "gfx942"."""
    if name.startswith("sm_"):
        return GPUTarget("cuda", int(name.removeprefix("sm_")), 32)
    return GPUTarget("hip", name, 64)


def inspect(kernel: TritonKernel, architecture: str, shared: Variant | None = None) -> Facts:
    """Compile `kernel` for its traced sizes and aligned tensors, or the launch that it has `shared` with others."""
    variant = shared or kernel.expected.variant
    binary = compile_for(target_named(architecture), variant)
    widths = access_widths(binary, variant.text)
    streamed = [widths[name] for value, name in kernel.signature.pointers.items() if _is_streamed(kernel, value)]
    return Facts(*resources(binary), min((min(found) for found in streamed if found), default=None))


def resources(binary: Any) -> tuple[int, int]:
    """The registers of a thread, and the bytes that it spills."""
    if "amdgcn" in binary.asm:
        listing = binary.asm["amdgcn"]
        return _number(r"\.vgpr_count:\s+(\d+)", listing), 4 * _number(r"\.vgpr_spill_count:\s+(\d+)", listing)
    registers, stack = registers_and_stack(binary)
    if not stack:
        return registers, 0
    # Only the assembler can tell libdevice's tables from spills.
    with tempfile.TemporaryDirectory() as directory:
        cubin, source = Path(directory, "kernel.cubin"), Path(directory, "kernel.ptx")
        source.write_text(binary.asm["ptx"])
        assembler = get_ptxas(binary.metadata.target.arch)
        (architecture,) = re.findall(r"\.target (\w+)", binary.asm["ptx"])
        log = _output(assembler.path, "-v", "--fmad=false", f"--gpu-name={architecture}", source, "-o", cubin)
        return registers, _number(r"(\d+) bytes spill stores", log)


def access_widths(binary: Any, text: str) -> defaultdict[str, set[int]]:
    """The bits that the loads and stores through each pointer parameter move, found by their source lines."""
    lines = text.splitlines()
    widths: defaultdict[str, set[int]] = defaultdict(set)
    line, is_inline = 0, False
    for instruction in (binary.asm.get("ptx") or binary.asm["amdgcn"]).splitlines():
        if "inline asm" in instruction:
            is_inline = "begin" in instruction
        elif location := re.match(r"\s*\.loc\s+\d+\s+(\d+)", instruction):
            line = line if is_inline else int(location[1]) or line  # Inline assembly counts its own lines.
        elif (bits := _bits(instruction)) and (pointer := re.search(r"\((p\d+)\b", lines[line - 1])):
            widths[pointer[1]].add(bits)
    return widths


def _bits(instruction: str) -> int | None:
    if found := _PTX_ACCESS.search(instruction):
        return int(found[1] or 1) * int(found[2])
    if found := _AMD_ACCESS.search(instruction):
        return _AMD_BITS[found[1]] * int(found[2] or 1)
    return None


def _is_streamed(kernel: TritonKernel, value: Value) -> bool:
    """Whether all accesses to `value` run along the kernel's inner loop, through whole, aligned 16-byte pieces.

    This asks the kernel as it was scheduled, so the emitter's own choices cannot excuse a narrow access.
    """
    scheduled = kernel.kernel
    loops = (*scheduled.parallel_axes, *scheduled.reduction_axes)

    def is_vector(access: Access) -> bool:
        lanes = VECTOR_BYTES // access.dtype.itemsize
        along = next((var for var in reversed(loops) if stride_along(access.address, var) == 1), None)
        if along is None or loops[-1] not in leaves_of(access.address):
            return False
        steps = by_varying_part(access.address - along).values()
        return all(hint(step) % lanes == 0 for step in (along.extent, *steps))

    # Atomics are scalar, and a partial is stored once for a whole run of rows.
    is_combined = any(s.result is value and isinstance(s, Update | Partial) and s.combiner for s in scheduled.stores)
    return not is_combined and all(is_vector(access) for access in accesses(scheduled) if access.value is value)


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def _number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))
