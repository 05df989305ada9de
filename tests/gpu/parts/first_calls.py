"""The time of a workload's first call, in a new process with empty caches, while the other parts share the cores."""

import tempfile

from benchmarks import measure
from benchmarks.workloads import WORKLOADS

from ..environment import caches_in
from ..results import Outcome
from ..workloads import INDUCTOR, OURS, TARGETS
from .timings import setting_for
from .torch_worker import TorchWorker


def serve(connection):
    worker = TorchWorker(connection)
    measure.enter_environment(caches_in(tempfile.mkdtemp()))
    setting = setting_for(worker.settings)

    def run(name):
        workload, backend = name.split()
        return Outcome("passed", data={"seconds": measure.first_call(WORKLOADS[workload], setting, backend)})

    workloads = [name for name, target in TARGETS.items() if not target.products]
    worker.serve([f"{workload} {backend}" for workload in workloads for backend in (INDUCTOR, OURS)], run)
