"""Small programs on CUDA tensors."""

import torch
import torch.nn.functional as F
from torch import nn


class Decoder(nn.Module):
    """One attention layer with a key-value cache."""

    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        with torch.device("cuda"):
            self.embed, self.norm = nn.Embedding(96, 128), nn.RMSNorm(128)
            self.project, self.head = nn.Linear(128, 384, bias=False), nn.Linear(128, 96)
            self.register_buffer("cache", torch.zeros(2, 1, 2, 32, 64))
        self.to(dtype)

    def forward(self, token, position):
        x = self.embed(token)
        query, *fresh = self.project(self.norm(x)).view(1, 1, 3, 2, 64).permute(2, 0, 3, 1, 4)
        self.cache.index_copy_(3, position, torch.stack(fresh))
        visible = torch.arange(32, device="cuda") <= position
        mixed = F.scaled_dot_product_attention(query, *self.cache, attn_mask=visible.view(1, 1, 1, 32))
        logits = self.head(x + F.silu(mixed.reshape(1, 1, 128)))
        return logits, logits.argmax(-1)


class Encoder(nn.Module):
    def __init__(self, attention_dropout=0.0):
        super().__init__()
        self.attention_dropout = attention_dropout
        self.norm, self.project = nn.LayerNorm(64, device="cuda"), nn.Linear(64, 192, device="cuda")

    def forward(self, x):
        parts = self.project(self.norm(x)).unsqueeze(1).chunk(3, -1)
        mixed = F.scaled_dot_product_attention(*parts, dropout_p=self.attention_dropout, is_causal=True)
        return x + F.dropout(F.gelu(mixed.squeeze(1)), 0.1)


def convolutions():
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(32, 8, 1)
    return nn.Sequential(*layers).cuda()


def tokens(count):
    """All alive at once, so that no two have one address."""
    return [(torch.tensor([[n]], device="cuda"), torch.tensor([n], device="cuda")) for n in range(count)]
