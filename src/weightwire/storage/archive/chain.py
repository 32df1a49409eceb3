"""Reading a part's blocks: from the last whole copy of each, through the patches since then."""

import threading
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import xxhash

from weightwire.errors import WeightwireError
from weightwire.layout.columns import Bools, Ints
from weightwire.layout.recutting import words_of
from weightwire.memory import gil
from weightwire.memory.digests import digest_runs
from weightwire.memory.patches import apply_patches
from weightwire.storage.archive import keys
from weightwire.storage.archive.index import Index
from weightwire.storage.archive.records import Damaged, Part
from weightwire.storage.archive.versions import Archive
from weightwire.storage.base import File
from weightwire.storage.retrier import Retrier

IsBase = Callable[[Index, Ints], Bools]
"""Given some places among the blocks: whether the reader has the base of this index there."""


class Chain:
    """For any thread. It reads an earlier part's index only when a block leads there."""

    def __init__(self, archive: Archive, model: str, part: Part, retrier: Retrier) -> None:
        self._archive, self._model, self._retrier = archive, model, retrier
        self._lock = threading.Lock()
        self._files: dict[str, File] = {}
        self._name = part.index
        self.top = archive.index(model, part.index, part.checksum, retrier)
        self._links = [self.top]

    @gil.in_short_turns()
    def read(self, blocks: Ints, runs: Ints) -> int:
        """Fill host memory, and check it. Returns the bytes that this took."""
        manifest, left = self.top.manifest, np.arange(len(blocks), dtype=np.int64)
        layers: list[tuple[Index, Ints]] = []
        while len(left):
            link = self._link(len(layers))
            is_here = ~link.has_patch[blocks[left]] | bool(link.whole_file)
            self._read_whole(link, blocks[left[is_here]], runs[left[is_here]])
            layers.append((link, left := left[~is_here]))
        found = self._archive.each(lambda layer: self.patches(layer[0], blocks[layer[1]]), layers)
        words, nbytes = words_of(manifest, manifest.blocks.row[blocks]), int(runs[:, 1].sum())
        for (link, places), patches in zip(layers, found, strict=True):  # They add up in any order.
            if not apply_patches(patches, runs[places], words[places]).all():
                raise Damaged(self._show(link.delta.file if link.delta else ""), "a patch is wrong")
            nbytes += sum(map(len, filter(None, patches)))
        if len(wrong := blocks[digest_runs(self.top.kind, runs) != self.top.digests[blocks]]):
            name = manifest.names[manifest.blocks.row[wrong[0]]]
            raise Damaged(self._show(self._name), f"the bytes that it gives {name!r} are wrong")
        return nbytes

    def since(self, blocks: Ints, is_base: IsBase) -> tuple[list[list[bytes] | None], int]:
        """For each block, the patches from what the reader has, if any lead on from that."""
        left, reached = np.arange(len(blocks), dtype=np.int64), np.zeros(len(blocks), dtype=bool)
        layers: list[tuple[Index, Ints]] = []
        while len(left):
            link = self._link(len(layers))
            if not len(left := left[link.has_patch[blocks[left]]]):
                break
            layers.append((link, left))
            reached[left] = is_base(link, left)
            left = left[:0] if link.whole_file else left[~reached[left]]
        layers = [(link, places[reached[places]]) for link, places in layers]
        found = self._archive.each(lambda layer: self.patches(layer[0], blocks[layer[1]]), layers)
        steps: list[list[bytes | None]] = [[] for _ in blocks]
        for (_, places), patches in zip(layers, found, strict=True):
            for place, patch in zip(places.tolist(), patches, strict=True):
                steps[place].append(patch)
        nbytes = sum(len(patch or b"") for patches in found for patch in patches)
        return [list(filter(None, s)) if s and None not in s else None for s in steps], nbytes

    def patches(self, link: Index, blocks: Ints) -> list[bytes | None]:
        """`None` for one that is damaged."""
        if (delta := link.delta) is None or not len(blocks):
            return [None] * len(blocks)
        offsets, lengths = link.delta_offsets[blocks], delta.lengths[blocks]
        data, starts = np.zeros(lengths.sum(), dtype=np.uint8), np.cumsum(lengths) - lengths
        if (some := lengths > 0).any():
            file = self._file(delta.file, needed=not link.whole_file)
            some &= offsets + lengths <= file.size
            runs = np.column_stack((data.ctypes.data + starts, lengths))
            self._read_ranges(file, offsets[some], runs[some])
        table = zip(
            starts.tolist(), lengths.tolist(), delta.checksums[blocks].tolist(), strict=True
        )
        patches = ((data[at : at + length].tobytes(), due) for at, length, due in table)
        return [p if xxhash.xxh3_64_intdigest(p) == due else None for p, due in patches]

    def _link(self, depth: int) -> Index:
        with self._lock:
            while len(self._links) <= depth:
                delta = self._links[-1].delta
                assert delta is not None
                names = delta.base_index, delta.base_checksum
                base = self._archive.index(self._model, *names, self._retrier)
                if (base.manifest, base.kind) != (self.top.manifest, self.top.kind):
                    raise Damaged(self._show(delta.base_index), "it has other tensors")
                self._links.append(base)
            return self._links[depth]

    def _read_whole(self, link: Index, blocks: Ints, runs: Ints) -> None:
        if not len(blocks):
            return
        table = link.manifest.blocks
        if link.whole_file:
            name, offsets = (
                link.whole_file,
                link.row_offsets[table.row[blocks]] + table.start[blocks],
            )
        else:
            assert link.delta is not None
            name, offsets = link.delta.file, link.delta_offsets[blocks]
        file = self._file(name, needed=True)
        if offsets.min() < 0 or (offsets + runs[:, 1]).max() > file.size:
            raise Damaged(self._show(name), "it is cut short")
        self._read_ranges(file, offsets, runs)

    def _read_ranges(self, file: File, offsets: Ints, runs: Ints) -> None:
        if not len(order := np.argsort(offsets, kind="stable")):
            return
        offsets, runs = offsets[order], runs[order]
        ends = offsets + runs[:, 1]
        edges = [0, *(np.flatnonzero(offsets[1:] != ends[:-1]) + 1).tolist(), len(runs)]

        def read(some: tuple[int, int]) -> None:
            start, end = int(offsets[some[0]]), int(ends[some[1] - 1])
            with self._archive.vault.reading(file, start, end, self._retrier) as stream:
                stream(runs[slice(*some)])

        try:
            self._archive.each(read, pairwise(edges))
        except WeightwireError:
            self._retrier.pause(0)
            if self._archive.vault.find(file.name, Retrier(0, self._retrier.silence)) is None:
                raise self._archive.gone(file.name) from None
            raise

    def _file(self, name: str, *, needed: bool) -> File:
        key = f"{keys.of_data(self._model)}/{name}"
        with self._lock:
            if name not in self._files:
                self._files[name] = self._archive.vault.find(key, self._retrier) or File(key, 0, "")
        if needed and not self._files[name].tag:
            raise self._archive.gone(key)
        return self._files[name]

    def _show(self, name: str) -> str:
        return self._archive.show(f"{keys.of_data(self._model)}/{name}")
