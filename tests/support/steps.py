"""Training steps as a delta sees them: a few bits change, in seeded places."""

import numpy as np
import torch

from tests.support.layouts import assert_same_bytes, noise
from tests.support.sharding import part, shards_in

BLOCK = 512 << 10


def weights(seed=0, rows=600):
    """Several blocks that are cut unevenly, and a small tensor."""
    shapes = {"up": (rows, 1001), "down": (1001, rows), "norm": (77,)}
    return {n: noise(s, torch.bfloat16, seed + i) for i, (n, s) in enumerate(shapes.items())}


def stepped(tensors, seed, share=0.01):
    """New tensors, in which that share of the elements has moved by 1 to 3 in its last place."""
    random, result = np.random.default_rng(seed), {}
    for name, tensor in tensors.items():
        result[name] = tensor.clone(memory_format=torch.contiguous_format)
        if tensor.numel():
            word = min(tensor.itemsize, 8)
            words = result[name].view(-1).view(torch.uint8).numpy().view(f"<u{word}")
            at = np.flatnonzero(random.random(len(words)) < share)
            moves = random.choice([-3, -2, -1, 1, 2, 3], len(at)).astype(words.dtype)
            words[at] = words[at] ^ 1 if tensor.dtype == torch.bool else words[at] + moves
    return result


def copy_of(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def cut(tensors, dim, parts, which):
    return {name: part(t, (min(dim, t.ndim - 1), parts, which)) for name, t in tensors.items()}


def nbytes(tensors):
    return sum(shard.tensor.nbytes for _, shard in shards_in(tensors))


def assert_exact(state, whole):
    """Bit for bit, for tensors or shards."""
    for name, shard in shards_in(state):
        box = tuple(slice(a, a + n) for a, n in zip(shard.offset, shard.shape, strict=True))
        assert_same_bytes({name: shard.tensor.reshape(shard.shape)}, {name: whole[name][box]})


def assert_was_delta(report, most=0.02):
    assert 0 < report.wire_bytes < most * report.nbytes, report
