"""Grow Gray-Scott patterns in place, time a step eagerly and with mutsafe, and draw the field.

Usage: python examples/simulation.py [PICTURE [STEPS]]. The picture is a PGM file, and a small one is also printed.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

SIDE, FEED, KILL = 256, 0.037, 0.06
SHADES = " .:-=+*#%@"


def laplacian(field: torch.Tensor) -> torch.Tensor:
    return field.roll(1, 0) + field.roll(-1, 0) + field.roll(1, 1) + field.roll(-1, 1) - 4 * field


def step(u: torch.Tensor, v: torch.Tensor) -> None:
    reaction = u * v * v
    du = 0.2 * laplacian(u) - reaction + FEED * (1 - u)
    dv = 0.1 * laplacian(v) + reaction - (FEED + KILL) * v
    u += du
    v += dv


def simulate(advance: Callable[[torch.Tensor, torch.Tensor], None], steps: int) -> tuple[torch.Tensor, float]:
    """The second chemical's field, and the microseconds of a step."""
    torch.manual_seed(0)
    drops = (torch.rand(SIDE // 8, SIDE // 8) < 0.02).repeat_interleave(8, 0).repeat_interleave(8, 1)
    u, v = 1 - 0.5 * drops, 0.25 * drops + 1e-3
    advance(u, v)
    start = time.perf_counter()
    for _ in range(steps):
        advance(u, v)
    return v, (time.perf_counter() - start) / steps * 1e6


def draw(field: torch.Tensor, path: Path) -> None:
    level = field / field.max()
    path.write_bytes(f"P5 {SIDE} {SIDE} 255\n".encode() + (level * 255).byte().numpy().tobytes())
    for row in (level[: SIDE // 4 : 2, :100] * (len(SHADES) - 1)).long().tolist():
        print("".join(SHADES[shade] for shade in row))


picture = Path(sys.argv[1] if len(sys.argv) > 1 else "gray_scott.pgm")
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 5000
expected, eager = simulate(step, steps)
field, compiled = simulate(torch.compile(step, backend="mutsafe"), steps)
torch.testing.assert_close(field, expected)
draw(field, picture)
print(f"The fields match. A step takes {eager:.0f} us eagerly and {compiled:.0f} us compiled. See {picture}.")
