"""The baseline: XOR with the previous version, and zstd at level 1, as in ModelExpress.

It works on one block at a time, in a buffer that stays in the cache, and zstd and numpy both
release the GIL.
"""

import numpy as np
import zstandard

BLOCK_BYTES = 512 << 10


def blocks_of(arrays):
    return [
        data[start : start + BLOCK_BYTES]
        for data in (array.view(np.uint8) for array in arrays)
        for start in range(0, len(data), BLOCK_BYTES)
    ]


def encode(old_blocks, new_blocks):
    compressor, scratch = zstandard.ZstdCompressor(level=1), np.empty(BLOCK_BYTES, np.uint8)
    return [
        compressor.compress(np.bitwise_xor(old, new, out=scratch[: len(new)]))
        for old, new in zip(old_blocks, new_blocks, strict=True)
    ]


def apply(frames, blocks):
    decompressor, scratch = zstandard.ZstdDecompressor(), np.empty(BLOCK_BYTES, np.uint8)
    for frame, block in zip(frames, blocks, strict=True):
        changes = scratch[: len(block)]
        decompressor.stream_reader(frame).readinto(changes)
        block ^= changes
