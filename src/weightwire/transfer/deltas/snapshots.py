"""A publisher's patches: how its snapshot differs from the one before."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from weightwire.layout.columns import Ints, ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.recutting import words_of
from weightwire.memory.base import Memory
from weightwire.memory.patches import Compare, compare_on_host, diff_runs
from weightwire.transfer.contents.staging import Loan, Snapshot
from weightwire.transfer.deltas.patches import Patches


class SnapshotPatches(Patches):
    """Keeps the base from being reused for as long as any block may yet be compared with it."""

    def __init__(self, memory: Memory, base: Snapshot, loan: Loan) -> None:
        super().__init__(memory.manifest)
        self.base_version, self.base_digests = base.version, base.digests
        self.base_manifest = base.memory.manifest
        self._both: tuple[Memory, Memory] | None = base.memory, memory
        self._loan = loan
        self._base_blocks = _counterparts(memory.manifest, self.base_manifest)
        self._open &= self._base_blocks >= 0
        if not self._open.any():
            self._finish()

    def _make(self, blocks: Ints, densest: float) -> Sequence[bytes | None]:
        patches: list[bytes | None] = [None] * len(blocks)
        if (both := self._both) is None:
            return patches
        (old, new), theirs = both, self._base_blocks[blocks]
        rows = self.manifest.blocks.row[blocks]
        for some, compare in _comparers(old, old.manifest.blocks.row[theirs], new, rows):
            runs = old.placement.runs[theirs[some]], new.placement.runs[blocks[some]]
            made = diff_runs(*runs, words_of(self.manifest, rows[some]), densest, compare)
            for place, patch in zip(some.tolist(), made, strict=True):
                patches[place] = patch
        return patches

    def _finish(self) -> None:
        self._both = None
        self._loan.give_back()


def _comparers(
    old: Memory, theirs: Ints, new: Memory, ours: Ints
) -> Iterator[tuple[Ints, Compare]]:
    """Places among these pairs of rows, in as few groups as can be, and how to compare each."""
    if not new.placement.devices:
        yield np.arange(len(ours), dtype=np.int64), compare_on_host
        return
    from weightwire.memory.device_patches import compare_on_device

    before, after = (
        [memory.owners[owner] for owner in memory.placement.regions.owner[rows].tolist()]
        for memory, rows in ((old, theirs), (new, ours))
    )
    groups = defaultdict(list)
    for place, (first, second) in enumerate(zip(before, after, strict=True)):
        groups[first.data_ptr(), second.data_ptr()].append(place)
    for places in groups.values():
        yield ints(places), partial(compare_on_device, (before[places[0]], after[places[0]]))


@lru_cache(maxsize=4)
def _counterparts(new: Manifest, old: Manifest) -> Ints:
    """For each block, the old one with the same name, box and dtype, or -1."""
    if new == old:
        return np.arange(len(new.blocks), dtype=np.int64)

    def keys(manifest: Manifest) -> list[object]:
        return [(n, manifest.tensor(r), manifest.box(r)) for r, n in enumerate(manifest.names)]

    firsts = dict(zip(keys(old), old.blocks.first[old.tie].tolist(), strict=True))
    rows = new.blocks.row
    first = ints([firsts.get(key, -1) for key in keys(new)])[rows]
    return np.where(first < 0, -1, first + np.arange(len(rows)) - new.blocks.first[rows])
