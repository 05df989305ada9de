"""Gate on what the workloads compile to, which is the same on every machine: no count may exceed its budget."""

import argparse
import json
import sys
from pathlib import Path

import torch

from mutsafe_backend.diagnostics.record import recording
from mutsafe_backend.ir.index import hint
from mutsafe_backend.ir.kernel import Kernel
from mutsafe_backend.ir.layout import iterations
from mutsafe_backend.ir.plan import Copy, Invoke, Launch, Work
from mutsafe_backend.ir.values import Value

from .measure import compiled, saved_bytes
from .workloads import WORKLOADS, Setting, Workload

BUDGETS = Path(__file__).with_name("budgets.json")


def bytes_moved(step: Work) -> int:
    """What a kernel or a copy reads and writes, with each element counted once in each direction."""
    if isinstance(step, Launch):
        return _traffic(step.kernel)
    return 2 * step.value.bytes_hint if isinstance(step, Copy) else 0


def _traffic(kernel: Kernel) -> int:
    read: dict[Value, int] = {}
    for load in kernel.loads:
        read[load.value] = read.get(load.value, 0) + hint(iterations(list(load.loops))) * load.dtype.itemsize
    written = (min(hint(iterations(s.loops)) * s.body.dtype.itemsize, s.result.bytes_hint) for s in kernel.stores)
    return sum(min(size, value.bytes_hint) for value, size in read.items()) + sum(written)


def count(workload: Workload) -> dict[str, int]:
    setting = Setting(scale="tiny")
    case = workload.case(setting)
    function = compiled(case, "mutsafe")
    torch.compiler.reset()
    with recording() as compilations:
        case.step(function)
    steps = [step for compilation in compilations for step in compilation.plan.work]
    return {
        "kernels": sum(isinstance(step, Launch) for step in steps),
        "calls": sum(isinstance(step, Invoke) for step in steps),
        "bytes moved": sum(map(bytes_moved, steps)),
        "bytes saved": saved_bytes(case, function, setting),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__)
    parser.add_argument("--update", action="store_true", help="count every workload and make that the budget")
    parser.add_argument("--quick", action="store_true", help="leave out the models that are slowest to trace")
    arguments = parser.parse_args()
    budgets = json.loads(BUDGETS.read_text())
    excesses = []
    for name, workload in WORKLOADS.items():
        if arguments.quick and not arguments.update and name.startswith(("mobilenet", "bert", "vit")):
            continue
        counts = count(workload)
        print(f"{name:26}", ", ".join(f"{number} {what}" for what, number in counts.items()), flush=True)
        budget = budgets[name] = counts if arguments.update else budgets.get(name, dict.fromkeys(counts, 0))
        excesses += [f"{name}: {n} {what}, budget {budget[what]}" for what, n in counts.items() if n > budget[what]]
    if arguments.update:
        BUDGETS.write_text("{\n" + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in budgets.items()) + "\n}\n")
    print("\n".join(excesses) or "every count is within its budget")
    return int(bool(excesses))


if __name__ == "__main__":
    sys.exit(main())
