"""Blocks: the unit that is digested, requested and marked as done.

A shard's elements, in row-major order whatever its strides, are cut into blocks of `BLOCK_BYTES`.
No block spans two shards, so a block has the same digest in every holder of that shard.
"""

from collections.abc import Iterator

import numpy as np

from weightwire.layout.columns import Ints, spread

BLOCK_BYTES = 512 << 10  # Part of the wire protocol: digests depend on it.
BATCH_BLOCKS = 1000  # With a header, a batch fits the 1,024 iovecs of one system call.
LONG = 8  # With no buffer at either end, a batch may have this many times the blocks and bytes.
ALIGNMENT = 16  # The largest element, so that any block in a buffer can be viewed in its dtype.


class Blocks:
    """The blocks of a list of shards, numbered in order."""

    def __init__(self, nbytes: Ints) -> None:
        self.count: Ints = -(-nbytes // BLOCK_BYTES)
        self.first: Ints = np.cumsum(self.count) - self.count
        self.row: Ints = np.repeat(np.arange(len(nbytes), dtype=np.int64), self.count)
        self.start: Ints = (np.arange(len(self.row)) - self.first[self.row]) * BLOCK_BYTES
        self.length: Ints = np.minimum(nbytes[self.row] - self.start, BLOCK_BYTES)

    def __len__(self) -> int:
        return len(self.row)

    def of(self, rows: Ints) -> Ints:
        return spread(self.first[rows], self.count[rows])


def aligned(lengths: Ints) -> Ints:
    return -(-lengths // ALIGNMENT) * ALIGNMENT


def batches(lengths: Ints, max_bytes: int, max_count: int = BATCH_BLOCKS) -> Iterator[slice]:
    """Group consecutive blocks so that each group fits a buffer of `max_bytes`, or is one block."""
    ends = np.cumsum(aligned(lengths))
    start = 0
    while start < len(ends):
        limit = (ends[start - 1] if start else 0) + max_bytes
        stop = min(int(np.searchsorted(ends, limit, side="right")), start + max_count)
        stop = max(stop, start + 1)
        yield slice(start, stop)
        start = stop
