"""Teach the compiler what a custom operator computes, so that it fuses with its neighbours.

The decomposition works in place on a tensor of its own.
"""

import torch

from mutsafe_backend import explain


@torch.library.custom_op("example::soft_cap", mutates_args=[])
def soft_cap(x: torch.Tensor, limit: float) -> torch.Tensor:
    return limit * torch.tanh(x / limit)


@soft_cap.register_fake
def _(x: torch.Tensor, limit: float) -> torch.Tensor:
    return torch.empty_like(x)


def soft_cap_in_pieces(x: torch.Tensor, limit: float) -> torch.Tensor:
    return x.div(limit).tanh_().mul_(limit)


def attention_weights(scores: torch.Tensor) -> torch.Tensor:
    return soft_cap(scores * 0.125, 3.0).softmax(-1)


table = {torch.ops.example.soft_cap.default: soft_cap_in_pieces}
scores = 20 * torch.randn(8, 32)

print(explain(attention_weights)(scores), end="\n\n")
print(explain(attention_weights, decompositions=table)(scores), end="\n\n")

# `verify` compares the first call with eager, and would name a decomposition that is wrong.
compiled = torch.compile(attention_weights, backend="mutsafe", options={"decompositions": table, "verify": 1})
torch.testing.assert_close(compiled(scores), attention_weights(scores))
