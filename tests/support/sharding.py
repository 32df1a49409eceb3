"""Sharded state dicts. Each element holds its global index, and each destination starts as NaN."""

import math
import uuid
from contextlib import ExitStack, contextmanager

import torch

from weightwire import Shard


def indexed(shapes, start=0):
    whole = {}
    for name, shape in shapes.items():
        whole[name] = torch.arange(start, start := start + math.prod(shape)).float().view(shape)
    assert start < 2**24, "float32 could not tell its elements apart"
    return whole


def part(tensor, *cuts, device="cpu"):
    """A Shard with memory of its own. Each cut is (dimension, parts, which), as `torch.chunk`."""
    offset, view = [0] * tensor.ndim, tensor
    for dim, parts, which in cuts:
        size = -(-view.shape[dim] // parts)
        start = min(which * size, view.shape[dim])
        view = view.narrow(dim, start, min(size, view.shape[dim] - start))
        offset[dim] += start
    own = view.clone(memory_format=torch.contiguous_format).to(device)
    return Shard(own, offset, tensor.shape)


def shards_in(state):
    for name, value in state.items():
        for shard in value if isinstance(value, list) else [value]:
            plain = not isinstance(shard, Shard)
            yield name, Shard(shard, [0] * shard.ndim, shard.shape) if plain else shard


def blanked(state):
    for _, shard in shards_in(state):
        shard.tensor.fill_(math.nan)
    return state


def is_blank(state):
    return all(shard.tensor.isnan().all() for _, shard in shards_in(state))


def assert_holds(state, whole):
    for name, shard in shards_in(state):
        box = tuple(slice(a, a + n) for a, n in zip(shard.offset, shard.shape, strict=True))
        expected = whole[name][box].to(shard.tensor.dtype)
        assert torch.equal(shard.tensor.reshape(shard.shape).cpu(), expected), name


@contextmanager
def published(clients, model, states, version="1", run=None, **options):
    """One rank for each state. `clients` is one for each, or a single one for all."""
    run = run or uuid.uuid4().hex
    clients = clients if isinstance(clients, list) else [clients] * len(states)
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                client.publish(
                    model, version, state, rank=rank, world_size=len(states), run=run, **options
                )
            )
            for rank, (client, state) in enumerate(zip(clients, states, strict=True))
        ]
