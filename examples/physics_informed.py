"""Solve u'' = -u with u(0) = 0 and u'(0) = 1 by a physics-informed network, eagerly and with mutsafe.

The loss has a second derivative in it, so training takes a third.
"""

import torch
from torch import nn

STEPS = 400


def slope(u: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(u.sum(), t, create_graph=True)[0]


def residual(network: nn.Module, t: torch.Tensor) -> torch.Tensor:
    u = network(t)
    velocity = slope(u, t)
    return (slope(velocity, t) + u).square().mean() + u[0, 0].square() + (velocity[0, 0] - 1).square()


def train(*, compiled: bool) -> tuple[torch.Tensor, float]:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    t = torch.linspace(0, 3, 64).unsqueeze(1).requires_grad_()
    loss_of = torch.compile(residual, backend="mutsafe") if compiled else residual

    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(network, t)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), (network(t) - t.sin()).abs().max().item()


(eager, _), (mutsafe, error) = train(compiled=False), train(compiled=True)
print("step     eager   mutsafe")
for step in (0, 49, 99, STEPS - 1):
    print(f"{step + 1:4}  {eager[step]:.6f}  {mutsafe[step]:.6f}")
torch.testing.assert_close(mutsafe[:100], eager[:100], rtol=1e-2, atol=1e-5)
assert error < 0.05
print(f"The losses match, and the network is within {error:.3f} of sin(t).")
