"""Ask whether a backend gives what eager gives. Name backends as arguments; the default is inductor and mutsafe."""

import sys

import torch

from mutsafe_backend import audit


def shift(x: torch.Tensor) -> None:
    x[1:] = x[:-1].clone()


def rescale(x: torch.Tensor, factor: float = 1) -> torch.Tensor:
    return x * factor


for backend in sys.argv[1:] or ["inductor", "mutsafe"]:
    print(audit(shift, backend)(torch.arange(1000.0)))
    print(audit(rescale, backend)(torch.arange(4.0)))
