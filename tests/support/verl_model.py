"""A model that needs only torch, since every Ray actor pays for each import."""

import torch
from torch import nn

TOKENS = torch.tensor([[1, 500, 17_000, 7, 333]])


class Policy(nn.Module):
    """Its embedding is more than a worker fetches at a time, so an update has a middle."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(17_001, 256)
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(12))
        self.head = nn.Linear(256, 11, bias=False)
        self.register_buffer("shift", torch.tensor(0))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return self.head(hidden) + self.shift
