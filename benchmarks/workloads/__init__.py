"""The benchmark's programs, by name."""

from . import attention, decode, derivatives, fields, in_place, memory_bound, models, particles
from .case import Case, Setting, Workload

IN_PLACE, MEMORY_BOUND, MODELS, DECODE, ATTENTION = "in-place", "memory-bound", "models", "decode", "attention"
SIMULATION, GENERATION = "simulation", "generation"

WORKLOADS = {
    workload.name: workload
    for workload in (
        *(Workload(build.__name__, IN_PLACE, build) for build in in_place.ALL),
        *(Workload(build.__name__, MEMORY_BOUND, build) for build in memory_bound.ALL),
        *(Workload(name, MODELS, build) for name, build in models.ALL.items()),
        *(Workload(build.__name__, SIMULATION, build) for build in (*fields.ALL, *particles.ALL)),
        # Tuned Inductor is no peer here: with frozen weights, it indexes the cache out of bounds.
        Workload(decode.smollm2_generate.__name__, GENERATION, decode.smollm2_generate),
        *(Workload(build.__name__, DECODE, build) for build in decode.ALL),
        *(Workload(build.__name__, ATTENTION, build) for build in attention.ALL),
        *(Workload(build.__name__, "derivatives", build) for build in derivatives.ALL),
    )
}

__all__ = ["DECODE", "IN_PLACE", "MEMORY_BOUND", "MODELS", "SIMULATION", "WORKLOADS", "Case", "Setting", "Workload"]
