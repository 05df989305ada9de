"""Generate tokens with a key-value cache that is updated in place, and check that nothing copies it."""

import torch
from torch import nn

from mutsafe_backend import explain

VOCABULARY, WIDTH, HEADS, LENGTH = 100, 64, 4, 16


class Decoder(nn.Module):
    """One attention layer that takes one token at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norm, self.qkv, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.keys = nn.Buffer(torch.zeros(1, HEADS, LENGTH, WIDTH // HEADS))
        self.values = nn.Buffer(torch.zeros(1, HEADS, LENGTH, WIDTH // HEADS))

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x = self.tokens(token) + self.positions(position)
        query, key, value = self.qkv(self.norm(x)).view(3, 1, HEADS, 1, -1)
        self.keys[:, :, position] = key
        self.values[:, :, position] = value
        visible = (torch.arange(LENGTH) <= position)[None]
        attended = nn.functional.scaled_dot_product_attention(query, self.keys, self.values, visible)
        return self.head(x + attended.reshape(1, WIDTH)).argmax(-1)


def new_decoder() -> Decoder:
    torch.manual_seed(0)
    return Decoder()


def generate(step: nn.Module) -> list[int]:
    tokens = [torch.tensor([1])]
    for position in range(LENGTH):
        tokens.append(step(tokens[-1], torch.tensor([position])))
    return torch.cat(tokens).tolist()


with torch.no_grad():
    eager = generate(new_decoder())
    compiled = generate(torch.compile(new_decoder(), backend="mutsafe"))
    report = explain(new_decoder())(torch.tensor([1]), torch.tensor([0]))

print("eager:  ", eager)
print("mutsafe:", compiled, end="\n\n")
print(report)
assert compiled == eager
assert not report.to_dict()["halves"][0]["copies"]
