"""XXH3-64 as a Triton kernel, so that a GPU checks what a holder on the host has digested.

It follows the xxHash specification for large inputs, with no seed and the default secret.
"""

from typing import Any

import numpy as np
import triton  # type: ignore[import-not-found, import-untyped, unused-ignore]
import triton.language as tl  # type: ignore[import-not-found, import-untyped, unused-ignore]

from weightwire.layout.columns import Ints

_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIMES_32 = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_PRIMES_64 = (
    0x9E3779B185EBCA87,
    0xC2B2AE3D27D4EB4F,
    0x165667B19E3779F9,
    0x85EBCA77C2B2AE63,
    0x27D4EB2F165667C5,
)
_AVALANCHE = 0x165667919E3779F9


def constants() -> Ints:
    """In words: the secret at 0, the last stripe's keys at 24, the merge's at 32, the first
    accumulators at 40, and three factors at 48."""
    (a, b, c), wide = _PRIMES_32, _PRIMES_64
    keys = np.frombuffer(_SECRET + _SECRET[121:185] + _SECRET[11:75], dtype="<u8")
    rest = np.array([c, *wide[:4], b, wide[4], a, a, wide[0], _AVALANCHE], dtype=np.uint64)
    return np.concatenate((keys, rest)).view(np.int64)


def digest(runs: Any, digests: Any, table: Any) -> None:
    """Queue the digests of (address, length) pairs: each a multiple of 8, and over 240 bytes."""
    _xxh3[(len(digests),)](runs, digests, table, num_warps=1)


@triton.jit  # type: ignore[untyped-decorator]
def _stripes(words: tl.tensor, at: tl.tensor, keys: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """What rows of 8 words add to the accumulators. Each word also goes to its neighbour's."""
    keyed = tl.load(words + at, wanted, 0) ^ keys
    beside = tl.load(words + (at ^ 1), wanted, 0)
    return tl.sum(tl.where(wanted, beside + (keyed & 0xFFFFFFFF) * (keyed >> 32), 0), axis=0)


@triton.jit  # type: ignore[untyped-decorator]
def _xxh3(runs: tl.tensor, digests: tl.tensor, constants: tl.tensor) -> None:
    run, table = tl.program_id(0), constants.to(tl.pointer_type(tl.uint64))
    words = tl.load(runs + 2 * run).to(tl.pointer_type(tl.uint64))
    length = tl.load(runs + 2 * run + 1).to(tl.int32)
    lane, stripe = tl.arange(0, 8), tl.arange(0, 16)[:, None]
    at, keys = 8 * stripe + lane[None, :], tl.load(table + stripe + lane[None, :])
    sums, scramble, factor = tl.load(table + 40 + lane), tl.load(table + 16 + lane), table + 48

    rounds, prime = (length - 1) // 1024, tl.load(factor)
    for number in tl.range(0, rounds, loop_unroll_factor=4):
        sums += _stripes(words + 128 * number, at, keys, at >= 0)
        sums = (sums ^ (sums >> 47) ^ scramble) * prime
    sums += _stripes(words + 128 * rounds, at, keys, at < (length - 1) % 1024 // 64 * 8)
    sums += _stripes(words + length // 8 - 8, at, tl.load(table + 24 + lane[None, :]), at < 8)

    left, right = tl.split(tl.reshape(sums ^ tl.load(table + 32 + lane), (4, 2)))
    mixed = length.to(tl.uint64) * tl.load(factor + 1)
    mixed += tl.sum((left * right) ^ tl.umulhi(left, right))
    mixed = (mixed ^ (mixed >> 37)) * tl.load(factor + 2)
    tl.store(digests + run, (mixed ^ (mixed >> 32)).to(tl.int64, bitcast=True))
