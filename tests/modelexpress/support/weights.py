"""Seeded models that both sides build for themselves. Only torch is needed."""

import hashlib

import torch
from torch import nn

SHAPES = {"wide": (96, 8192), "tall": (3001, 256), "norm": (257,), "cube": (6, 10, 14)}


class Net(nn.Module):
    """With what a replica names in its own way: a tie, a strided weight and a passing buffer."""

    def __init__(self, seed, width=512):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.hidden = nn.Embedding(1500, width), nn.Linear(width, width)
        self.head = nn.Linear(width, 1500, bias=False)
        self.head.weight = self.embed.weight
        self.packed = nn.Parameter(torch.randn(width, width).t() / width)
        self.register_buffer("steps", torch.randint(1 << 40, (3,)))
        self.register_buffer("scale", torch.rand(width).bfloat16(), persistent=False)

    def forward(self, tokens):
        return self.head(self.hidden(self.embed(tokens)).tanh() @ self.packed * self.scale)


def state(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator).bfloat16() for name, shape in SHAPES.items()
    }


def sha256_of(tensors):
    def digest(tensor):
        flat = tensor.detach().contiguous().view(-1).view(torch.uint8)
        return hashlib.sha256(flat.clone().numpy()).hexdigest()

    return {name: digest(tensor) for name, tensor in tensors.items()}


def fingerprint(net):
    """Every tensor's bytes, and a forward pass."""
    logits = net(torch.arange(7))
    return sha256_of({**net.state_dict(), "scale": net.scale, "logits": logits})
