"""Making patches from two copies of some runs, and applying them in place."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.columns import Bools, Ints, spread
from weightwire.layout.patch_codec import MAX_WORD, Changes, decode, encode
from weightwire.memory import gil
from weightwire.memory.host import array_at
from weightwire.memory.lanes import on_a_core

DENSEST = 0.5  # A block with more of its words changed always goes whole.

_PAGE_BYTES = 4096  # No gap that is shorter can have a page that is not mapped.
_STEP_BYTES = 4 << 20  # What the comparison has found is then still in the CPU's cache.
_LONG_STEP_BYTES = 16 << 20
_CACHED_CHANGES = 1 << 14  # Their lines are still in the cache when they are written back.
_CHANGES_AT_ONCE, _MANY_CHANGES = 1 << 16, 1 << 19

Compare = Callable[[int, int, int, int, int], tuple[Ints, NDArray[Any]] | None]
"""Takes two addresses, a length in words, the word and a limit. Gives each change's place and
difference, or `None` if there are more than the limit."""


def changes_at_once() -> int:
    return _MANY_CHANGES if gil.is_contended() else _CHANGES_AT_ONCE


def compare_on_host(
    old: int, new: int, length: int, word: int, limit: int
) -> tuple[Ints, NDArray[Any]] | None:
    """Eight bytes at a time where it can, and then word by word in those that differ."""
    wide = word if (old | new | length * word) % MAX_WORD else MAX_WORD
    before, after = (array_at(each, (length * word // wide,), wide) for each in (old, new))
    if (groups := _places_of(before != after, limit)) is None:
        return None
    diff = after.take(groups).view(f"<u{word}")
    diff -= before.take(groups).view(diff.dtype)
    if len(changed := (diff != 0).nonzero()[0]) > limit:
        return None
    return _among(groups, changed, wide // word), diff.take(changed)


@on_a_core()
def diff_runs(
    old: Ints,
    new: Ints,
    words: Ints,
    densest: float = DENSEST,
    compare: Compare = compare_on_host,
) -> list[bytes | None]:
    """`None` for a run that has more than `densest` of its words changed.

    Runs under a page apart in both copies are compared in one go, with what lies between.
    """
    patches: list[bytes | None] = [None] * len(new)
    is_brisk = compare is compare_on_host and not gil.is_contended()
    step, at_once = _STEP_BYTES if is_brisk else _LONG_STEP_BYTES, changes_at_once()
    for word, runs in _by_word(words, new[:, 0] % words):
        starts, lengths = new[runs, 0] // word, new[runs, 1] // word
        table = np.column_stack((old[runs, 0], new[runs, 0], starts, starts + lengths)).tolist()
        found, pending = list[tuple[Ints, Changes]](), 0
        queue = _stretches(old[runs], new[runs], step)[::-1]
        while queue:
            first, end = queue.pop()
            there, here, start, _ = table[first]
            length = table[end - 1][3] - start
            limit = int(densest * length) if end - first == 1 else _MANY_CHANGES // 2
            if (result := compare(there, here, length, word, limit)) is not None:
                some = slice(first, end)
                kept, changes = _deal_out(*result, starts[some] - start, lengths[some], densest)
                changes.at[:] += start
                found.append((first + kept, changes))
                pending += len(changes.at)
            elif end - first > 1:
                queue += ((first + end) // 2, end), (first, (first + end) // 2)
            if found and (pending >= at_once or not queue):
                places, parts = zip(*found, strict=True)
                done = np.concatenate(places)
                made = encode(Changes(*map(np.concatenate, zip(*parts, strict=True))), starts[done])
                for run, patch in zip(runs[done].tolist(), made, strict=True):
                    patches[run] = patch
                found, pending = [], 0
    return patches


@on_a_core()
def apply_patches(
    patches: Sequence[bytes | None], runs: Ints, words: Ints, *, undo: bool = False
) -> Bools:
    """In host memory. Returns which were sound, and leaves the runs of the others as they were."""
    applied = np.zeros(len(runs), dtype=bool)
    step = _MANY_CHANGES if gil.is_contended() else _CACHED_CHANGES
    for word, which in _by_word(words, runs[:, 0] % words):
        first = int(runs[which, 0].min())
        bases, lengths = (runs[which, 0] - first) // word, runs[which, 1] // word
        # It spans whatever lies between the runs, which `decode` never points at. Only indexing
        # is safe on it: `take` and `ufunc.at` may copy all of it, and the latter writes that back.
        memory = array_at(first, (int((bases + lengths).max()),), word).view(f"<u{word}")
        some = [patches[run] for run in which.tolist()]
        for done, (_, at, diff) in decode(some, word, lengths, bases, changes_at_once()):
            diff = np.negative(diff) if undo else diff
            for start in range(0, len(at), step):
                memory[at[start : start + step]] += diff[start : start + step]
            applied[which[done]] = True
    return applied


def _places_of(flags: Bools, limit: int) -> Ints | None:
    """`flatnonzero`, faster where few are set.

    numpy mispredicts a branch for each flag where under a tenth are set, and has no branch where
    more are. So this finds the octets that have any, in a list padded to be that full, and then
    the flags in those.
    """
    if len(flags) < _PAGE_BYTES:
        return few if len(few := flags.nonzero()[0]) <= limit else None
    octets = np.packbits(flags, bitorder="little")
    count = len(octets)
    padded = np.ones(count + count // 8, dtype=bool)
    np.not_equal(octets, 0, out=padded[:count])
    found = padded.nonzero()[0]
    found = found[: len(found) - count // 8]
    if 8 * len(found) > limit and np.count_nonzero(flags) > limit:
        return None
    if 2 * len(found) > count:
        return flags.nonzero()[0]
    bits = np.unpackbits(octets.take(found), bitorder="little").view(bool).nonzero()[0]
    return _among(found, bits, 8)


def _among(groups: Ints, places: Ints, size: int) -> Ints:
    """From places in some groups laid end to end, to those in all. The size is a power of two."""
    shift = size.bit_length() - 1
    at: Ints = groups.take(places >> shift)
    at <<= shift
    at += places & (size - 1)
    return at


def _by_word(words: Ints, misalignment: Ints) -> Iterator[tuple[int, Ints]]:
    kinds = words * BLOCK_BYTES + misalignment
    for kind in sorted(set(kinds.tolist())):
        yield kind // BLOCK_BYTES, np.flatnonzero(kinds == kind)


def _stretches(old: Ints, new: Ints, step: int) -> list[tuple[int, int]]:
    gap = new[1:, 0] - new[:-1].sum(axis=1)
    joins = (gap >= 0) & (gap < _PAGE_BYTES) & (np.diff(new[:, 0] - old[:, 0]) == 0)
    joins &= np.diff((np.cumsum(new[:, 1]) - 1) // step) == 0
    edges = [0, *(np.flatnonzero(~joins) + 1).tolist(), len(new)]
    return list(pairwise(edges))


def _deal_out(
    at: Ints, diff: NDArray[Any], starts: Ints, lengths: Ints, densest: float
) -> tuple[Ints, Changes]:
    """The runs that are sparse enough, and their changes. Padding has some of its own."""
    first = at.searchsorted(starts)
    count = at.searchsorted(starts + lengths) - first
    kept = np.flatnonzero(count <= densest * lengths)
    if (count := count[kept]).sum() < len(at):
        at, diff = at[inside := spread(first[kept], count)], diff[inside]
    return kept, Changes(count, at, diff)
