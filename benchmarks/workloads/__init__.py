"""The benchmark's programs, by name."""

from . import in_place, memory_bound, models
from .case import Case, Setting, Workload

IN_PLACE, MEMORY_BOUND, MODELS = "in-place", "memory-bound", "models"

WORKLOADS = {
    workload.name: workload
    for workload in (
        *(Workload(build.__name__, IN_PLACE, build) for build in in_place.ALL),
        *(Workload(build.__name__, MEMORY_BOUND, build) for build in memory_bound.ALL),
        *(Workload(name, MODELS, build) for name, build in models.ALL.items()),
    )
}

__all__ = ["IN_PLACE", "MEMORY_BOUND", "MODELS", "WORKLOADS", "Case", "Setting", "Workload"]
