"""Train a small classifier eagerly and with mutsafe, and compare the losses.

The model writes in place, draws random numbers and updates running statistics.
"""

import torch
from torch import nn

STEPS = 30


def train(*, compiled: bool) -> torch.Tensor:
    torch.manual_seed(0)
    points = torch.randn(256, 2)
    labels = (points[:, 0] * points[:, 1] > 0).long()
    model = nn.Sequential(
        nn.Linear(2, 32, bias=False), nn.BatchNorm1d(32), nn.SiLU(inplace=True), nn.Dropout(0.1), nn.Linear(32, 2)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    forward = torch.compile(model, backend="mutsafe") if compiled else model

    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(forward(points), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


eager, mutsafe = train(compiled=False), train(compiled=True)
print("step   eager  mutsafe")
for step in (0, 9, 19, STEPS - 1):
    print(f"{step + 1:4}  {eager[step]:.4f}   {mutsafe[step]:.4f}")
torch.testing.assert_close(mutsafe, eager, rtol=1e-3, atol=1e-4)
print("The losses match.")
