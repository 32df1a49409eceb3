"""A reader with CUDA tensors, for a test whose own process is the holder."""

import hashlib

import torch

import weightwire as ww
from tests.support import layouts


class Reader:
    def connect(self, server, transport):
        self.client = ww.connect(server, transport=transport, timeout=20)

    def pull(self, model, version):
        """The SHA-256 of each tensor that arrived."""
        into = {
            name: layouts.guarded(shape or (1,), getattr(torch, dtype), "cuda").view(shape)
            for name, (shape, dtype) in self.client.describe(model, version).tensors.items()
        }
        self.client.pull(model, version, into, serve=False)
        return sha256(into)


def sha256(tensors):
    return {name: hashlib.sha256(layouts.raw(t)).hexdigest() for name, t in tensors.items()}
