"""The two kinds of block digest, computed on the host. Both are part of the wire protocol.

`xxh3` is XXH3-64. `sum64` is for device memory, where all words can be taken at once: the block's
little-endian signed 32-bit words, padded with zeros, each times its own weight, summed modulo
2**64.
"""

from functools import cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.columns import Ints
from weightwire.memory import gil
from weightwire.memory.host import ADDRESS_SPACE

Digests = NDArray[np.uint64]

XXH3 = "xxh3"
SUM64 = "sum64"
KINDS = (XXH3, SUM64)

_KEEPS_GIL = 64 << 10  # xxhash releases the GIL for anything longer.


def digest_runs(kind: str, runs: Ints) -> Digests:
    return np.array(_xxh3(runs) if kind == XXH3 else _sum64(runs), dtype=np.uint64)


@cache
def sum64_weights() -> Ints:
    """One weight per word of a block.

    They are odd, so any change to one word changes the sum. Their low 18 bits all differ, so any
    swap of two words does. The other bits are SplitMix64's, so larger changes cancel only by
    chance.
    """
    index = np.arange(BLOCK_BYTES // 4, dtype=np.uint64)
    mixed = (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed << np.uint64(18) | index << np.uint64(1) | np.uint64(1)).view(np.int64)


def _xxh3(runs: Ints) -> list[int]:
    # Releasing the GIL lets threads hash side by side, so it is kept only when that is costly.
    digest = _xxh3_keeping_gil if gil.is_contended() else xxhash.xxh3_64_intdigest
    return [
        digest(ADDRESS_SPACE[address : address + length])
        for address, length in zip(runs[:, 0].tolist(), runs[:, 1].tolist(), strict=True)
    ]


def _xxh3_keeping_gil(block: memoryview) -> int:
    if len(block) <= _KEEPS_GIL:
        return xxhash.xxh3_64_intdigest(block)
    state = xxhash.xxh3_64()
    for start in range(0, len(block), _KEEPS_GIL):
        state.update(block[start : start + _KEEPS_GIL])
    return state.intdigest()


def _sum64(runs: Ints) -> list[int]:
    weights, digests = sum64_weights(), []
    for address, length in runs.tolist():
        block = ADDRESS_SPACE[address : address + length]
        words = np.frombuffer(bytes(block) + bytes(-length % 4) if length % 4 else block, "<i4")
        # Quicker than `dot`, which first makes a 64-bit copy of all the words.
        digests.append(int(np.einsum("i,i", words, weights[: len(words)])) % 2**64)
    return digests
