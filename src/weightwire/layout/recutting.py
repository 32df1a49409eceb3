"""Patches of some slices of a manifest's shards, made into patches of other slices.

One function reshards a delta, gathers a relay's parcels into its blocks, and adds up several steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from weightwire.layout.columns import Bools, Ints, dense_strides, spread
from weightwire.layout.manifest import Manifest
from weightwire.layout.patch_codec import MAX_WORD, Changes, decode, encode
from weightwire.layout.slices import Slices

_ALL_AT_ONCE = 2**62  # The caller keeps it small.


class _Places(NamedTuple):
    """Slices, counted in words. All shards lie end to end, which gives each word one number."""

    corner: Ints  # The number of the shard's first word.
    whole: Ints  # The shard's shape.
    offset: Ints
    shape: Ints
    start: Ints
    length: Ints
    low: Ints  # The numbers between which the slice lies.
    high: Ints

    @property
    def are_runs(self) -> bool:
        return bool((self.high - self.low == self.length).all())


def words_of(manifest: Manifest, rows: Ints) -> Ints:
    return np.minimum(manifest.itemsize[rows], MAX_WORD)


def recut(
    manifest: Manifest, held: Slices, patches: Sequence[bytes], wanted: Slices
) -> list[bytes]:
    """What no held slice has counts as unchanged. Raises `ValueError` for a malformed patch."""
    results, theirs, ours = (
        [b""] * len(wanted.row),
        *(words_of(manifest, each.row) for each in (held, wanted)),
    )
    for word in set(ours.tolist()):
        given, asked = np.flatnonzero(theirs == word), np.flatnonzero(ours == word)
        if len(given):
            some = [patches[run] for run in given.tolist()]
            changes = _in_shards(_places(manifest, held.take(given), word), some, word)
            made = _in_slices(_places(manifest, wanted.take(asked), word), changes)
            for run, patch in zip(asked.tolist(), made, strict=True):
                results[run] = patch
    return results


def _places(manifest: Manifest, slices: Slices, word: int) -> _Places:
    per_element = manifest.itemsize[slices.row] // word
    scale = np.ones_like(slices.shape)
    scale[:, -1] = per_element
    corner = manifest.blocks.first[slices.row] << 20  # No block has that many words.
    low, high = (corner + end // word for end in slices.span(manifest))
    boxes = (each * scale for each in (manifest.shape[slices.row], slices.offset, slices.shape))
    whole, offset, shape = boxes
    start, length = slices.start * per_element, slices.length * per_element
    return _Places(corner, whole, offset, shape, start, length, low, high)


def _in_shards(held: _Places, patches: Sequence[bytes], word: int) -> Changes:
    """In rising order, and each word once. The count is no longer of use."""
    bases = held.low if held.are_runs else held.start
    decoded = list(decode(patches, word, held.length, bases, _ALL_AT_ONCE))
    if len(decoded) != 1 or len(decoded[0][0]) != len(patches):
        raise ValueError("a patch is malformed")
    count, at, diff = decoded[0][1]
    if not held.are_runs:
        at = _move(at, count, held.shape, held.offset, held.whole)[0]
        at += np.repeat(held.corner, count)
    if (at[1:] <= at[:-1]).any():
        order = np.argsort(at, kind="stable")
        at = at[order]
        firsts = np.flatnonzero(np.diff(at, prepend=-1))
        at, diff = at[firsts], np.add.reduceat(diff[order], firsts, dtype=diff.dtype)
        at, diff = at[diff != 0], diff[diff != 0]
    return Changes(count, at, diff)


def _in_slices(wanted: _Places, changes: Changes) -> list[bytes]:
    first = changes.at.searchsorted(wanted.low)
    count = changes.at.searchsorted(wanted.high) - first
    near = spread(first, count)
    at = changes.at[near]
    if wanted.are_runs:
        return encode(Changes(count, at, changes.diff[near]), wanted.low)
    at -= np.repeat(wanted.corner, count)
    at, inside = _move(at, count, wanted.whole, -wanted.offset, wanted.shape)
    kept = np.flatnonzero(inside)
    count = np.diff(kept.searchsorted(np.cumsum(count)), prepend=0)
    return encode(Changes(count, at[kept], changes.diff[near[kept]]), wanted.start)


def _move(at: Ints, count: Ints, shape: Ints, shift: Ints, other: Ints) -> tuple[Ints, Bools]:
    """From row-major numbers in one box to those in another, and whether each lies in that.

    It overwrites `at`.
    """
    strides = dense_strides(other, np.ones_like(count))
    moved, inside = np.zeros_like(at), np.ones(len(at), dtype=bool)
    for axis in reversed(range(shape.shape[1])):
        if axis and (shape[:, axis] == 1).all() and not shift[:, axis].any():
            continue
        index = at
        if axis:
            at = index // (size := _for_each(shape[:, axis], count))
            index -= at * size
        index += _for_each(shift[:, axis], count)
        inside &= index.view(np.uint64) < _for_each(other[:, axis], count).view(np.uint64)
        index *= _for_each(strides[:, axis], count)
        moved += index
    return moved, inside


def _for_each(column: Ints, count: Ints) -> Ints:
    """A value for each change. Where one will do for all, numpy is several times as fast."""
    return column[:1] if (column == column[0]).all() else np.repeat(column, count)
