"""Print the Triton kernel for a residual add and an RMS norm. Needs Triton, but no GPU."""

import torch

from mutsafe_backend import explain


def add_and_normalise(residual: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    residual += x
    return residual * torch.rsqrt(residual.square().mean(-1, keepdim=True) + 1e-6) * weight


device = "cuda" if torch.cuda.is_available() else "cpu"
residual, x = torch.randn(64, 512, device=device), torch.randn(64, 512, device=device)
report = explain(add_and_normalise, target="triton", strict=True)(residual, x, torch.ones(512, device=device))

print(report)
for graph in report.to_dict()["halves"]:
    for step in graph["steps"]:
        if step["kind"] == "kernel":
            print(f"\n{step['code']}")
