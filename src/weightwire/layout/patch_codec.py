"""A patch: how one run of words differs from what it was. It is sent, and it is archived.

A word is an element, or half of a 16-byte one, taken as an unsigned little-endian integer. So NaNs
and -0.0 are numbers like any other. An empty patch says that nothing changed. Any other is a list
of zstd frames that state their sizes, each after its length as a little-endian uint32:

1. The steps from each change to the next, from just before the run. A byte below 255 goes on by
   itself plus one, and marks a change. 255 goes on by 255.
2. For each byte of a word, from the lowest: that byte of each change's difference, which is new
   less old, wrapped, and then zigzagged. A length of 0 stands for zeros, as do missing frames.

Everything works on many runs at once, for in a busy process each call into numpy may cost 5 ms.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from weightwire.layout.blocks import batches
from weightwire.layout.columns import Ints, ints

MAX_WORD = 8

_LENGTH = struct.Struct("<I")
_FURTHER = 255
# Nearly all the gain is Huffman's. Short matches in such bytes are chance, and cost time and space.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
_IN_ONE_CALL = "multi_compress_to_buffer" in zstandard.backend_features  # Not in every build.


class Changes(NamedTuple):
    """Those of several runs, run after run, and in rising order within each."""

    counts: Ints  # For each run.
    at: Ints  # The number of the word, plus its run's base.
    diff: NDArray[Any]  # Unsigned, and as wide as a word.


class _Frames(NamedTuple):
    changes: int
    steps: int
    frames: list[memoryview]


def encode(changes: Changes, bases: Ints) -> list[bytes]:
    count, at, diff = changes
    patches = [b""] * len(count)
    if not len(runs := np.flatnonzero(count)):
        return patches
    ends = np.cumsum(count)[runs]
    firsts = ends - count[runs]
    gaps = np.empty(len(at), dtype=np.int32)
    np.subtract(at[1:], at[:-1], out=gaps[1:], casting="unsafe")
    gaps[firsts] = at[firsts] - bases[runs] + 1
    gaps -= 1
    further = gaps // _FURTHER
    gaps -= further * _FURTHER
    further += 1
    further[0] -= 1
    marks = further.astype(np.int64)
    np.cumsum(marks, out=marks)
    steps = np.full(marks[-1] + 1, _FURTHER, dtype=np.uint8)
    steps[marks] = gaps.astype(np.uint8)

    word = diff.itemsize
    signed = diff.view(f"<i{word}")
    zigzag = (signed << 1) ^ (signed >> (8 * word - 1))
    used = np.bitwise_or.reduceat(zigzag, firsts).view(np.uint8).reshape(-1, word)
    columns = zigzag.view(np.uint8).reshape(-1, word)
    planes: list[Any] = [
        columns[:, n].copy().data if used[:, n].any() else b"" for n in range(word)
    ]

    stops, plain = (marks[ends - 1] + 1).tolist(), []
    table = zip([0, *stops], stops, firsts.tolist(), ends.tolist(), used.tolist(), strict=False)
    for start, stop, first, end, has in table:
        plain.append(steps.data[start:stop])
        plain += [plane[first:end] for plane, any_ in zip(planes, has, strict=True) if any_]
    packed = iter(_compress(plain))
    for run, has in zip(runs.tolist(), used.tolist(), strict=True):
        frames = [next(packed), *(next(packed) if any_ else b"" for any_ in has)]
        while not frames[-1]:
            frames.pop()
        patches[run] = b"".join(_LENGTH.pack(len(frame)) + frame for frame in frames)
    return patches


def count_changes(patch: bytes) -> int:
    """Without unpacking it. Only for one that is known to be sound."""
    return _split(patch, MAX_WORD, 2**62).changes if patch else 0


def decode(
    patches: Sequence[bytes | None], word: int, lengths: Ints, bases: Ints, at_once: int
) -> Iterator[tuple[Ints, Changes]]:
    """Yields some of the runs, and their changes, about `at_once` at a time. Lengths are in words.

    It leaves out `None`, and any patch that is malformed or reaches beyond its run. Nothing is
    unpacked that claims to be larger than its run allows.
    """
    split = {}
    for run, (patch, length) in enumerate(zip(patches, lengths.tolist(), strict=True)):
        try:
            if patch is not None:
                split[run] = _split(patch, word, length)
        except ValueError:
            continue
    runs, parts = ints(list(split)), list(split.values())
    queue = list(batches(ints([each.steps for each in parts]), at_once, len(parts)))[::-1]
    while queue:
        some = runs[batch := queue.pop()]
        try:
            changes = _unpack(parts[batch], word, lengths[some], bases[some])
        except (ValueError, zstandard.ZstdError):
            if len(some) > 1:
                middle = (batch.start + batch.stop) // 2
                queue += slice(middle, batch.stop), slice(batch.start, middle)
        else:
            yield some, changes


def _split(patch: bytes, word: int, length: int) -> _Frames:
    view, frames = memoryview(patch), list[memoryview]()
    if not view:
        return _Frames(0, 0, [])
    try:
        while view and len(frames) <= word:
            end = _LENGTH.size + _LENGTH.unpack_from(view)[0]
            if end > len(view):
                raise ValueError
            frames.append(view[_LENGTH.size : end])
            view = view[end:]
        steps = zstandard.frame_content_size(frames[0])
        (changes,) = {zstandard.frame_content_size(frame) for frame in frames[1:] if frame}
    except (struct.error, zstandard.ZstdError):
        raise ValueError from None
    if view or not 0 < changes <= steps <= length:
        raise ValueError
    return _Frames(changes, steps, frames)


def _unpack(parts: Sequence[_Frames], word: int, lengths: Ints, bases: Ints) -> Changes:
    count = ints([each.changes for each in parts])
    runs, parts = np.flatnonzero(count), [each for each in parts if each.changes]
    if not parts:
        return Changes(count, runs, np.zeros(0, dtype=f"<u{word}"))
    sized = [
        (frame, each.changes if number else each.steps)
        for each in parts
        for number, frame in enumerate(each.frames)
        if frame
    ]
    plain = iter(_decompress(sized))
    unpacked: list[list[Any]] = [
        [next(plain) if frame else None for frame in each.frames] for each in parts
    ]

    steps = np.frombuffer(b"".join(frames[0] for frames in unpacked), dtype=np.uint8)
    is_mark, lasts = steps != _FURTHER, np.cumsum([each.steps for each in parts]) - 1
    marks, ends = np.flatnonzero(is_mark), np.cumsum(count[runs])
    if len(marks) != ends[-1] or not np.array_equal(marks[ends - 1], lasts):
        raise ValueError
    reached = (steps + is_mark.view(np.uint8)).astype(np.int64)
    np.cumsum(reached, out=reached)
    before = np.concatenate(([0], reached[lasts[:-1]]))
    if (reached[lasts] - before > lengths[runs]).any():
        raise ValueError
    at = reached.take(marks)
    at += np.repeat(bases[runs] - before - 1, count[runs])

    zigzag = np.zeros(len(at), dtype=f"<u{word}")
    for plane in range(1, max(map(len, unpacked))):
        pieces = (
            frames[plane] if frames[plane:] and frames[plane] else bytes(each.changes)
            for frames, each in zip(unpacked, parts, strict=True)
        )
        zigzag.view(np.uint8)[plane - 1 :: word] = np.frombuffer(b"".join(pieces), dtype=np.uint8)
    one = zigzag.dtype.type(1)
    return Changes(count, at, (zigzag >> one) ^ np.negative(zigzag & one))


def _compress(plain: list[Any]) -> list[bytes]:
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    if not _IN_ONE_CALL:
        return list(map(compressor.compress, plain))
    packed = compressor.multi_compress_to_buffer(plain, threads=0)
    return [packed[number].tobytes() for number in range(len(plain))]


def _decompress(sized: list[tuple[Any, int]]) -> list[Any]:
    """Either way, zstd refuses a frame that does not have the size that it states."""
    decompressor, frames = zstandard.ZstdDecompressor(), [frame for frame, _ in sized]
    if not _IN_ONE_CALL:
        return list(map(decompressor.decompress, frames))
    sizes = np.array([size for _, size in sized], dtype=np.uint64).tobytes()
    plain = decompressor.multi_decompress_to_buffer(frames, decompressed_sizes=sizes, threads=0)
    return [plain[number].tobytes() for number in range(len(frames))]
