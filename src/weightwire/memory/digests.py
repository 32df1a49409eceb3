"""The two kinds of block digest, computed on the host. Both are part of the wire protocol.

`xxh3` is XXH3-64. `sum64` is for device memory, where all words can be taken at once: the block's
little-endian signed 32-bit words, padded with zeros, each times its own weight, summed modulo
2**64. Its weights are odd, and no two are equal or opposite modulo 2**33. So it always catches:

- any change within one word, which is below 2**32, times an odd number;
- any two flipped bits, and any swap of two aligned units of 1, 2 or 4 bytes. Either the two changes
  have different numbers of trailing zeros, or they are one number below 2**32 times the sum or the
  difference of two weights.

Any other change, such as a swap of 8-byte words or of rows, is missed only by chance. Taking the
weights as random, that chance is at most 2**(n - 63), where n is the lowest bit that changes in any
word. The worst case is 2**-32, when only the words' top bits do. For that the weights' low bits
must have no pattern: rows that differ only in their signs meet no others.
"""

from functools import cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.columns import Ints
from weightwire.memory import gil
from weightwire.memory.host import ADDRESS_SPACE, arrays_at

Digests = NDArray[np.uint64]

XXH3 = "xxh3"
SUM64 = "sum64"
KINDS = (XXH3, SUM64)

_SUM64_SEED = 63  # The first for which no two weights are equal or opposite modulo 2**33.
_KEEPS_GIL = 64 << 10  # xxhash releases the GIL for anything longer.
_SHORT_BYTES = 128 << 10
_GATHERED_BYTES = 1 << 20


def digest_runs(kind: str, runs: Ints) -> Digests:
    return np.array(_xxh3(runs) if kind == XXH3 else _sum64(runs), dtype=np.uint64)


@cache
def sum64_weights() -> Ints:
    """One for each word of a block: SplitMix64's numbers, made odd."""
    steps = np.arange(1, BLOCK_BYTES // 4 + 1, dtype=np.uint64)
    mixed = np.uint64(_SUM64_SEED) + steps * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed | np.uint64(1)).view(np.int64)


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


def _sum64(runs: Ints) -> Digests:
    """Each call of numpy gives up the GIL, so short blocks of one length share theirs."""
    digests, lengths = np.empty(len(runs), dtype=np.uint64), runs[:, 1]
    is_short = (lengths < _SHORT_BYTES) & (lengths % 4 == 0) & (lengths > 0)
    digests[~is_short] = _sum64_one_by_one(runs[~is_short])
    for length in set(lengths[is_short].tolist()):
        alike, step = np.flatnonzero(lengths == length), _GATHERED_BYTES // length
        everywhere, places = arrays_at(runs[alike, 0], (length // 4,), 4)
        for at in range(0, len(alike), step):
            words = everywhere[places[at : at + step]]
            sums = np.einsum("ij,j->i", words, sum64_weights()[: length // 4])
            digests[alike[at : at + step]] = sums.view(np.uint64)
    return digests


def _sum64_one_by_one(runs: Ints) -> list[int]:
    weights, digests = sum64_weights(), []
    for address, length in runs.tolist():
        block = ADDRESS_SPACE[address : address + length]
        words = np.frombuffer(bytes(block) + bytes(-length % 4) if length % 4 else block, "<i4")
        # Quicker than `dot`, which first makes a 64-bit copy of all the words.
        digests.append(int(np.einsum("i,i", words, weights[: len(words)])) % 2**64)
    return digests
