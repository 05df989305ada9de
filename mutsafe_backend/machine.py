"""The numbers behind the heuristics of fusion and batching. None of them affects what is computed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Machine:
    """A kind of device, as the passes before scheduling see it."""

    cheap_work: int  # Operations that cost less to repeat in each consumer than a trip through memory.
    repeated_work: int  # Operations that are worth a small kernel, to spare each row of a large one.
    busy_rows: int  # With fewer rows than this, a long reduction is split so that all cores take part.
    long_row: int  # Elements from which that is worth a second kernel.
    chunk: int  # Elements in each piece of a split reduction.
    tall_column: int  # Rows from which a column reduction goes by way of partial results.
    partial_runs: int  # How many runs of rows to aim for then.
    held_row: int  # Elements of a row that stay at hand for the passes that its moments take.
    batched_bytes: int  # Bytes of temporaries that batching may keep alive. Beyond that, launches cost little.
    widest_head: int  # Terms of a score, or features of a value, up to which attention is one kernel.
    multiplies_halves: bool  # Whether that kernel has instructions for half-precision scores, as the library has.
    short_inner_loop: int  # Iterations up to which an innermost loop is written out, to vectorise the next one.
    has_threads: bool  # Whether a few threads take long ranges in order, so each can keep a ring or a private grid.
    prefers_onednn: bool = False  # Whether oneDNN multiplies float32 matrices sooner than `torch.mm`.


Machines = Callable[[torch.device], Machine]

CPU = Machine(
    cheap_work=6, repeated_work=4, busy_rows=8, long_row=1 << 17, chunk=1 << 14, tall_column=64, partial_runs=16,
    held_row=1 << 17, batched_bytes=1 << 20, widest_head=1024, multiplies_halves=False, short_inner_loop=4,
    has_threads=True,
)  # fmt: skip
GPU = Machine(
    cheap_work=24, repeated_work=24, busy_rows=128, long_row=1 << 15, chunk=1 << 13, tall_column=256, partial_runs=256,
    held_row=1 << 13, batched_bytes=1 << 26, widest_head=256, multiplies_halves=True, short_inner_loop=0,
    has_threads=False,
)  # fmt: skip
