"""Ask whether a backend gives what eager gives. Name backends as arguments; the default is inductor and mutsafe."""

import sys

import torch

from mutsafe_backend import audit


def push(history: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    history[1:] = history[:-1].clone()
    history[0] = value
    return history.mean()


def rescale(x: torch.Tensor, factor: float = 1) -> torch.Tensor:
    return x * factor


for backend in sys.argv[1:] or ["inductor", "mutsafe"]:
    print(audit(push, backend)(torch.arange(1000.0), torch.tensor(-1.0)))
    print(audit(rescale, backend)(torch.arange(4.0)))
