"""Triton kernels over raw addresses, so one launch digests or copies any number of tensors."""

import subprocess
from typing import Any

import triton  # type: ignore[import-not-found, import-untyped, unused-ignore]
import triton.language as tl  # type: ignore[import-not-found, import-untyped, unused-ignore]

# Triton needs a C compiler, Python's headers, a writable cache, the driver and a GPU that it knows.
CANNOT_BUILD = (
    triton.errors.TritonError,
    subprocess.SubprocessError,
    AssertionError,
    ImportError,
    OSError,
    RuntimeError,
)

_TILE = 8192
_WARPS = 16


def digest(runs: Any, digests: Any, weights: Any) -> None:
    """Queue the digests of (address, length) pairs on the current stream."""
    _sum64[(len(digests),)](runs, digests, weights, TILE=_TILE, num_warps=_WARPS)


def copy(moves: Any) -> None:
    """Queue (target, source, length) copies on the current stream."""
    _copy[(len(moves),)](moves, TILE=_TILE, num_warps=_WARPS)


@triton.jit  # type: ignore[untyped-decorator]
def _copy(moves: tl.tensor, TILE: tl.constexpr) -> None:
    move = moves + 3 * tl.program_id(0)
    target, source, length = tl.load(move), tl.load(move + 1), tl.load(move + 2).to(tl.int32)

    words = tl.where((target | source) % 8 == 0, length // 8, 0)
    for start in range(0, words, TILE):
        at = start + tl.arange(0, TILE)
        word = tl.load(source.to(tl.pointer_type(tl.int64)) + at, at < words)
        tl.store(target.to(tl.pointer_type(tl.int64)) + at, word, at < words)

    for start in range(8 * words, length, TILE):
        at = start + tl.arange(0, TILE)
        byte = tl.load(source.to(tl.pointer_type(tl.int8)) + at, at < length)
        tl.store(target.to(tl.pointer_type(tl.int8)) + at, byte, at < length)


@triton.jit  # type: ignore[untyped-decorator]
def _sum64(runs: tl.tensor, digests: tl.tensor, weights: tl.tensor, TILE: tl.constexpr) -> None:
    run = tl.program_id(0)
    address, length = tl.load(runs + 2 * run), tl.load(runs + 2 * run + 1).to(tl.int32)
    sums = tl.zeros((TILE,), tl.int64)

    words = tl.where(address % 4 == 0, length // 4, 0)
    for start in range(0, words, TILE):
        at = start + tl.arange(0, TILE)
        word = tl.load(address.to(tl.pointer_type(tl.int32)) + at, at < words, 0)
        sums += word.to(tl.int64) * tl.load(weights + at)

    # A word is the sum of its bytes, each shifted into place as a signed 32-bit number.
    for start in range(4 * words, length, TILE):
        at = start + tl.arange(0, TILE)
        byte = tl.load(address.to(tl.pointer_type(tl.int8)) + at, at < length, 0)
        part = (byte.to(tl.int32) & 0xFF) << (at % 4 * 8)
        sums += part.to(tl.int64) * tl.load(weights + at // 4, at < length, 0)

    tl.store(digests + run, tl.sum(sums))
