"""A holder's patches. Each block's is made when it is first wanted, and kept until the release.

So a version that only near readers take costs nothing to encode, and for far ones the encoding
runs beside the wire, on as many threads as they have lanes.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from weightwire.layout.blocks import batches
from weightwire.layout.columns import Ints, ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.patch_codec import count_changes
from weightwire.layout.recutting import recut, words_of
from weightwire.layout.slices import Selection, Slices
from weightwire.memory.lanes import on_a_core
from weightwire.memory.patches import DENSEST, changes_at_once

Layers = Sequence[bytes] | None
"""A block's patches, one for each step. `None` if it has to come whole."""


class Patches(ABC):
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        count = len(manifest.blocks)
        self._made: dict[int, bytes] = {}
        self._share = np.zeros(count)  # Of words changed. For one not made, what it is above.
        self._open = np.ones(count, dtype=bool)  # Not made, and not known to be hopeless.
        self._making = np.zeros(count, dtype=bool)
        self._changed = threading.Condition()

    def of(self, selection: Selection, densest: float) -> list[bytes | None]:
        """`None` for each block or slice that is better sent whole."""
        if not isinstance(selection, Slices):
            return self._of_blocks(np.r_[selection], densest)
        blocks = selection.blocks_cut_from(self.manifest)
        found = zip(blocks.tolist(), self._of_blocks(blocks, densest), strict=True)
        layers = {block: None if patch is None else [patch] for block, patch in found}
        return cut_from_blocks(self.manifest, layers.__getitem__, selection)

    def close(self) -> None:
        with self._changed:
            self._open[:], self._made = False, {}
        self._finish()

    @abstractmethod
    def _make(self, blocks: Ints, densest: float) -> Sequence[bytes | None]: ...

    @abstractmethod
    def _finish(self) -> None:
        """Nothing more will be made. It may be told so again."""

    def _of_blocks(self, blocks: Ints, densest: float) -> list[bytes | None]:
        densest = min(densest, DENSEST)
        while True:
            with self._changed:
                due = blocks[self._open[blocks] & (self._share[blocks] < densest)]
                if not len(due):
                    pays = (self._share[blocks] <= densest).tolist()
                    made = map(self._made.get, blocks.tolist())
                    return [patch if ok else None for patch, ok in zip(made, pays, strict=True)]
                if not len(due := due[~self._making[due]]):
                    self._changed.wait()
                    continue
                self._making[due] = True
            try:
                self._keep(due, self._make(due, densest), densest)
            finally:
                with self._changed:
                    self._making[due] = False
                    self._changed.notify_all()

    def _keep(self, blocks: Ints, patches: Sequence[bytes | None], densest: float) -> None:
        lengths = self.manifest.blocks.length[blocks]
        words = lengths // words_of(self.manifest, self.manifest.blocks.row[blocks])
        table = zip(blocks.tolist(), lengths.tolist(), words.tolist(), patches, strict=True)
        with self._changed:
            for block, nbytes, count, patch in table:
                if not self._open[block]:
                    continue  # It was closed meanwhile, so its memory may have been reused.
                if patch is None:
                    self._share[block], self._open[block] = densest, densest < DENSEST
                else:
                    self._share[block], self._open[block] = count_changes(patch) / count, False
                    if len(patch) < nbytes:
                        self._made[block] = patch
            is_over = not self._open.any()
        if is_over:
            self._finish()


def cut_from_blocks(
    manifest: Manifest, layers_of: Callable[[int], Layers], slices: Slices
) -> list[bytes | None]:
    """A slice has a patch if all the blocks that it lies in have, and if that is the smaller."""
    first, count, _ = slices.blocks(manifest)
    spans = [range(a, a + n) for a, n in zip(first.tolist(), count.tolist(), strict=True)]
    layers = {block: layers_of(block) for block in {b for span in spans for b in span}}
    able = [n for n, span in enumerate(spans) if all(layers[b] is not None for b in span)]
    sizes = [sum(len(patch) for b in spans[n] for patch in layers[b] or ()) for n in able]
    results: list[bytes | None] = [None] * len(spans)
    limits = slices.nbytes(manifest).tolist()
    for batch in in_small_batches(sizes):
        blocks = sorted({block for n in able[batch] for block in spans[n]})
        given = [(block, patch) for block in blocks for patch in layers[block] or () if patch]
        held = Slices.of_blocks(manifest, ints([block for block, _ in given]))
        try:
            with on_a_core():
                made = recut(manifest, held, [p for _, p in given], slices.take(ints(able[batch])))
        except ValueError:
            continue
        for number, patch in zip(able[batch], made, strict=True):
            results[number] = patch if len(patch) < limits[number] else None
    return results


def in_small_batches(patch_bytes: Sequence[int]) -> Iterator[slice]:
    """A change takes about a byte in a patch, and fifty while it is being worked on."""
    return batches(ints(patch_bytes), changes_at_once(), len(patch_bytes))
