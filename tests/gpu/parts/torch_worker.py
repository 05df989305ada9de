"""The worker of every part that runs torch."""

import importlib.metadata
import sys

import torch

from mutsafe_backend.diagnostics.record import recording
from tests.cuda import stub
from tests.support.devices import device_fault, turn_off_tf32

from ..worker import Worker


class TorchWorker(Worker):
    def __init__(self, connection):
        super().__init__(connection)
        if self.settings.device == "cuda" and not torch.cuda.is_available():
            sys.exit("this needs a GPU, and torch finds none")
        turn_off_tf32()

    def describe_machine(self):
        on_gpu = self.settings.device == "cuda"
        return super().describe_machine() | {
            "device": torch.cuda.get_device_name() if on_gpu else "CPU",
            "is_stub": stub.is_active(),
            "torch": str(torch.__version__),
            "triton": importlib.metadata.version("triton") if on_gpu else None,
        }

    def attempt(self, run, name):
        """A device assert fails its own case and retires the process. A failure comes with the generated code."""
        with recording() as compilations:
            outcome, _ = super().attempt(run, name)
        if fault := device_fault(self.settings.device):
            outcome.status, outcome.summary = "failed", f"the device failed: {fault.splitlines()[0]}; {outcome.summary}"
        if outcome.status == "failed":
            outcome.evidence += "".join(map(_generated_code, compilations[-4:]))
        return outcome, fault is None


def _generated_code(compilation):
    kernels = dict.fromkeys(compilation.launcher.kernel_sources.values())
    return "\n".join(
        [f"\n--- generated for a {compilation.aot_graph.kind} graph", compilation.launcher.source, *kernels]
    )
