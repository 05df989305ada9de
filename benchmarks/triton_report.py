"""Compile the workloads' Triton kernels at their GPU sizes, and say what the binaries show.

The graphs are those of CUDA tensors. Where there is no GPU, the report runs on the tests' stub of CUDA.

The exit status is 1 if a kernel fails to compile, spills on sm_90 or has a narrow access to contiguous
aligned memory, or if a memory-bound block moves more than 1.1 times the bytes that it must.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from mutsafe_backend.codegen.triton.batch import BatchLauncher
from mutsafe_backend.codegen.triton.kernel import TritonKernel
from mutsafe_backend.errors import ToolchainError
from mutsafe_backend.ir.plan import Batch, Invoke, Launch, Plan
from mutsafe_backend.runtime.triton_devices import Gpu, Variant
from mutsafe_backend.schedule.gpu.blocks import VECTOR_BYTES
from mutsafe_backend.schedule.offsets import share_offsets
from tests.cuda import stub

from .counts import bytes_moved
from .triton_binaries import Facts, inspect
from .triton_plans import compile_for_cuda
from .workloads import MEMORY_BOUND, WORKLOADS, Workload

ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "gfx942")
DTYPES = ("float32", "bfloat16")
_MOST_TRAFFIC = 1.1
_WIDEST = 8 * VECTOR_BYTES


@dataclass(frozen=True)
class Binary:
    name: str
    architecture: str
    facts: Facts | None  # None if it did not compile.

    def faults(self) -> Iterator[str]:
        if self.facts is None:
            yield "does not compile"
            return
        if self.facts.spilled_bytes and self.architecture == "sm_90":
            yield f"spills {self.facts.spilled_bytes} bytes"
        if self.facts.width not in (None, _WIDEST):
            yield f"accesses contiguous, aligned memory {self.facts.width} bits at a time"


@dataclass(frozen=True)
class Entry:
    """One workload in one dtype."""

    workload: Workload
    dtype: str
    launches: int
    calls: int  # Of library functions. What they move is not counted.
    traffic: float | None  # Bytes moved over the least, where that is known.
    binaries: dict[Variant, list[Binary]]

    def faults(self) -> Iterator[str]:
        title = f"{self.workload.name} in {self.dtype}"
        for binary in _binaries([self]):
            yield from (f"{title}: {binary.name} on {binary.architecture} {fault}" for fault in binary.faults())
        if self.workload.group == MEMORY_BOUND and self.traffic is not None:
            if self.traffic > _MOST_TRAFFIC:
                yield f"{title} moves {self.traffic:.2f} times the least"
            if self.calls:
                yield f"{title} leaves {self.calls} calls to ATen, so its traffic is not known"


def examine(workload: Workload, dtype: str, architectures: Sequence[str]) -> Entry:
    case, compilations = compile_for_cuda(workload, getattr(torch, dtype))
    launches = [launch for each in compilations for launch in _launches(each.plan)]
    steps = [step for each in compilations for step in each.plan.work]
    kernels = dict(launches)

    def build(variant: Variant) -> list[Binary]:
        return [Binary(variant.name, each, _facts(kernels[variant], each, variant)) for each in architectures]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        binaries = dict(zip(kernels, pool.map(build, kernels)))
    traffic = sum(map(bytes_moved, steps)) / case.least_bytes if case.least_bytes else None
    return Entry(workload, dtype, len(launches), sum(isinstance(step, Invoke) for step in steps), traffic, binaries)


def _launches(plan: Plan) -> Iterator[tuple[Variant, TritonKernel]]:
    """What a GPU would launch, each with one of the kernels that it runs."""
    gpu = Gpu(0)
    shared = share_offsets(step.kernel for step in plan.work if isinstance(step, Launch))
    for step in plan.steps:
        alike: defaultdict[Variant, list[TritonKernel]] = defaultdict(list)
        for launch in step.launches if isinstance(step, Batch) else []:
            kernel = TritonKernel(launch.kernel, shared[launch.kernel], gpu, None)
            alike[kernel.expected.variant].append(kernel)
        for kernels in alike.values():
            yield from ((variant, kernels[0]) for variant in BatchLauncher(kernels, autotune=False).expected())


def _facts(kernel: TritonKernel, architecture: str, variant: Variant) -> Facts | None:
    try:
        return inspect(kernel, architecture, variant)
    except ToolchainError as error:
        print(error, error.__cause__, sep="\n", file=sys.stderr)
        return None


def _binaries(entries: Iterable[Entry]) -> list[Binary]:
    distinct = {variant: binaries for entry in entries for variant, binaries in entry.binaries.items()}
    return [binary for binaries in distinct.values() for binary in binaries]


def describe(entry: Entry) -> Iterator[str]:
    traffic = "" if entry.traffic is None else f", {entry.traffic:.3f} times the least bytes"
    yield f"{entry.workload.name} in {entry.dtype}: {entry.launches} launches, {entry.calls} ATen calls{traffic}"
    for variant, binaries in entry.binaries.items():
        cells = (
            f"{b.architecture} {b.facts.registers:3}/{b.facts.spilled_bytes}/{b.facts.width or '-':<3}"
            if b.facts
            else f"{b.architecture} FAILED"
            for b in binaries
        )
        yield f"  {'  '.join(cells)}  {variant.name}"


def summary(entries: Sequence[Entry], architectures: Sequence[str]) -> Iterator[str]:
    yield "| Architecture | Binaries | Failed | Most registers | Spilling | Contiguous and aligned | 128-bit |"
    yield "|---|---|---|---|---|---|---|"
    for architecture in architectures:
        found = [binary.facts for binary in _binaries(entries) if binary.architecture == architecture]
        facts = [each for each in found if each]
        widths = [each.width for each in facts if each.width]
        registers = max((each.registers for each in facts), default=0)
        spilling = sum(each.spilled_bytes > 0 for each in facts)
        row = architecture, len(found), len(found) - len(facts), registers, spilling, len(widths), widths.count(_WIDEST)
        yield f"| {' | '.join(map(str, row))} |"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.triton_report", description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="a group, or a regular expression for names")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--architecture", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    arguments = parser.parse_args(argv)
    chosen = [w for w in WORKLOADS.values() if re.search(arguments.only, w.name) or arguments.only == w.group]
    if not chosen:
        parser.error(f"--only {arguments.only!r} matches no group and none of {', '.join(WORKLOADS)}")
    if not torch.cuda.is_available():
        if problem := "torch does not find the stub's GPU" if stub.is_active() else stub.obstacle():
            parser.error(f"there is no GPU, and {problem}")
        command = [sys.executable, "-m", "benchmarks.triton_report", *(sys.argv[1:] if argv is None else argv)]
        with stub.environment() as variables:
            return subprocess.call(command, env=variables)
    print("For each kernel: registers / spilled bytes / bits in its narrowest contiguous, aligned access.")
    entries = []
    for workload in chosen:
        for dtype in arguments.dtype:
            entries.append(examine(workload, dtype, arguments.architecture))
            print(*describe(entries[-1]), sep="\n", flush=True)
    faults = [fault for entry in entries for fault in entry.faults()]
    print("", *summary(entries, arguments.architecture), "", *faults or ["Every target is met."], sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
