"""The parts of the run. Each is a module with a function `serve(worker)`, which only worker processes import."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    name: str
    module: str
    share: int  # Its weight when processes are shared out, in proportion to its work.
    patience: float  # Seconds after which one case counts as hung.
    isolated: bool = False  # Each case gets a new process.
    seconds_alone: float = 0  # What to keep in hand, at the end of the run, for cases that need an idle machine.


PARTS = (
    Part("timings", f"{__name__}.timings", share=5, patience=420, isolated=True, seconds_alone=75),
    Part("models", f"{__name__}.models", share=2, patience=240),
    Part("conformance", f"{__name__}.conformance", share=2, patience=150),
    Part("gpu-tests", f"{__name__}.gpu_tests", share=1, patience=150),
    Part("programs", f"{__name__}.programs", share=2, patience=90),
    Part("operators", f"{__name__}.operators", share=2, patience=150),
    Part("first-calls", f"{__name__}.first_calls", share=2, patience=300, isolated=True),
)
