"""A small model, and a few steps of training."""

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8))


def adamw(model, **kwargs):
    """With the default `eps`, rounding noise in a zero gradient would become a whole step."""
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, **kwargs)


def state(model):
    return dict(model.state_dict()), {name: p.grad for name, p in model.named_parameters()}


def train(model, optimizer, loss_of, steps=3):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        with torch.device("cpu"):  # Under a default device of CUDA, torch 2.11 would count the steps there.
            optimizer.step()
        losses.append(loss.detach())
    return losses, state(model)
