"""The benchmark's workloads that the run times, and the speed that each should reach."""

from typing import NamedTuple

# Each backend may be followed by a mode of torch.compile.
OURS, OURS_GRAPHED = "mutsafe", "mutsafe/reduce-overhead"
INDUCTOR, INDUCTOR_GRAPHED = "inductor", "inductor/reduce-overhead"
BACKENDS = ("eager", INDUCTOR, INDUCTOR_GRAPHED, OURS, OURS_GRAPHED)


class Target(NamedTuple):
    speedup: float
    ours: str = OURS
    rival: str = INDUCTOR
    products: bool = False  # Whether products with few rows are generated, which on CUDA they are not by default.


_IN_PLACE, _ELSEWHERE = Target(1.1), Target(1.0)

# The slowest to compile come first. All are held on the GPU at once, five times each, which rules out the largest.
TARGETS = {
    "llama_training": _ELSEWHERE,
    "adamw": _IN_PLACE,
    "resnet18_training": _ELSEWHERE,
    "llama_decode": Target(1.0, OURS_GRAPHED, INDUCTOR_GRAPHED),
    "llama_decode+products": Target(1.0, OURS_GRAPHED, INDUCTOR_GRAPHED, products=True),
    "decode_batch_of_8+products": Target(1.0, OURS_GRAPHED, INDUCTOR_GRAPHED, products=True),
    "flex_window_alibi": _ELSEWHERE,
    "residual_rms_norm": _ELSEWHERE,
    "cross_entropy": _ELSEWHERE,
    "stencil": _IN_PLACE,
    "message_passing": _IN_PLACE,
}
