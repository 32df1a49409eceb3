"""What stock readers must be told of a holding's memory."""

import numpy as np

from weightwire.errors import Conflict, InvalidInput
from weightwire.layout.blocks import batches
from weightwire.memory.base import Memory
from weightwire.memory.buffers import BufferPool
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.memory.window import open_window
from weightwire.modelexpress.protocol.digest import ShardDigest
from weightwire.transfer.serving.offer import Offer


def accelerator_of(memory: Memory) -> str:
    """Stock readers take all of a peer's memory to be of their own kind."""
    if memory.is_mapped:
        raise InvalidInput("Stock readers take tensors, and this holding has files")
    on_devices, held = memory.placement.device_rows, np.flatnonzero(memory.manifest.own_bytes)
    if not len(on_devices):
        return "cpu"
    if len(on_devices) < len(held) or not memory.is_reachable:
        raise InvalidInput(
            "Stock readers need all tensors on the host, or all on NVIDIA GPUs: publish only those"
        )
    return "cuda"


def device_id_of(memory: Memory) -> int:
    return min(memory.placement.devices, default=0)


def shard_digests(offer: Offer, pool: BufferPool) -> list[str]:
    """Made from bytes that still have our own digests, so that the chain is unbroken."""
    memory, manifest, blocks = offer.memory, offer.memory.manifest, offer.memory.manifest.blocks
    digests = [ShardDigest() for _ in range(len(manifest))]
    for batch in batches(blocks.length, pool.slot_bytes):
        with open_window(memory, batch, pool) as window:
            window.gather()
            for row, (address, length) in zip(blocks.row[batch], window.runs.tolist(), strict=True):
                digests[row].update(ADDRESS_SPACE[address : address + length])
            found = window.digests(memory.placement.digest_kind)
            if len(wrong := np.flatnonzero(found != offer.digests[batch])):
                name = window.name_at(int(wrong[0]))
                raise Conflict(f"{name!r} has changed since it was published: publish it again")
    return [digests[row].hexdigest() for row in manifest.tie]
