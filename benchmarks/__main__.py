"""Time eager, Inductor and mutsafe in one run. The exit status is 1 on a failure, wrong result or regression."""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch

from . import measure, report
from .processes import in_new_process
from .workloads import WORKLOADS, Setting, Workload


def main() -> int:
    arguments = _parse_arguments()
    setting = Setting(arguments.device, getattr(torch, arguments.dtype), arguments.scale)
    chosen = [w for w in WORKLOADS.values() if re.search(arguments.only, w.name) or arguments.only == w.group]
    if not chosen:
        sys.exit(f"--only {arguments.only!r} matches no group and none of {', '.join(WORKLOADS)}")
    earlier = json.loads(arguments.compare.read_text()) if arguments.compare else None
    arguments.out.mkdir(parents=True, exist_ok=True)

    bandwidth = in_new_process(setting, {}, measure.copy_bandwidth, setting)
    run = {"machine": _describe(setting, bandwidth), "copy_bandwidth": bandwidth, "workloads": {}}
    for number, workload in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {workload.name:26}", end=" ", file=sys.stderr, flush=True)
        print(_add_to(run, workload, setting, arguments), file=sys.stderr)
        (arguments.out / "results.json").write_text(json.dumps(run, indent=1) + "\n")

    (arguments.out / "results.md").write_text(text := report.markdown(run), "utf-8")
    if run["workloads"]:
        report.draw_chart(run, arguments.out / "results.png")
    faults = [
        f"{name}: differs from eager" for name, e in run["workloads"].items() if not e["mutsafe"]["matches_eager"]
    ]
    faults += [f"{name}: could not be measured" for name in run.get("failures", ())]
    faults += report.regressions(run, earlier, arguments.tolerance) if earlier else []
    print(text, *faults, sep="\n")
    return int(bool(faults))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--scale", choices=("tiny", "cpu", "gpu"), help="the sizes; by default those for the device")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a group, or a regular expression for names")
    parser.add_argument("--rounds", type=int, default=15, help="the least number of turns that each backend gets")
    parser.add_argument("--no-first-calls", dest="first_calls", action="store_false", help="skip the compile times")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), metavar="DIR")
    parser.add_argument("--compare", type=Path, metavar="JSON", help="an earlier run's results.json")
    parser.add_argument("--tolerance", type=float, default=0.2, help="the loss that counts as a regression")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    arguments.scale = arguments.scale or ("cpu" if arguments.device == "cpu" else "gpu")
    return arguments


def _add_to(run: dict[str, Any], workload: Workload, setting: Setting, arguments: argparse.Namespace) -> str:
    """Measure one workload, and say how it went. Its exception or crash does not end the run."""
    try:
        entry = run["workloads"][workload.name] = _measure(workload, setting, arguments)
    except Exception:
        run.setdefault("failures", {})[workload.name] = text = traceback.format_exc()
        return f"failed\n{text}"
    return f"{report.speedup(entry):.2f}x Inductor, {report.speedup(entry, 'eager'):.2f}x eager"


def _measure(workload: Workload, setting: Setting, arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.first_calls:
        return {
            "group": workload.group,
            **in_new_process(setting, {}, measure.steady_state, workload, setting, arguments.rounds),
        }
    with tempfile.TemporaryDirectory(prefix="mutsafe-benchmark-") as folder:
        caches = {f"{name}_CACHE_DIR": os.path.join(folder, name) for name in ("MUTSAFE", "TORCHINDUCTOR", "TRITON")}
        caches["TMPDIR"] = folder  # Inductor keeps its precompiled headers there.
        firsts = [(backend, kind) for backend in ("mutsafe", "inductor") for kind in ("cold", "warm")]
        firsts += [(measure.DYNAMO, "warm"), ("aot_eager", "warm")]  # The last is part of the released format.
        seconds = [
            in_new_process(setting, caches, measure.first_call, workload, setting, backend) for backend, _ in firsts
        ]
        entry = in_new_process(setting, caches, measure.steady_state, workload, setting, arguments.rounds)
    for (backend, kind), taken in zip(firsts, seconds):
        entry.setdefault(backend, {})[f"{kind}_seconds"] = taken
    return {"group": workload.group, **entry}


def _describe(setting: Setting, bandwidth: float) -> str:
    on_cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    device = on_cpu if setting.device == "cpu" else torch.cuda.get_device_name()
    return f"{device}, torch {torch.__version__}, {setting.dtype}; a copy moves {bandwidth / 1e9:.1f} GB/s."


if __name__ == "__main__":
    sys.exit(main())
