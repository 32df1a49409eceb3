"""An archived version as a source: one for each rank that saved it, after every peer."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from weightwire.layout.blocks import BLOCK_BYTES, batches
from weightwire.layout.columns import Bools, Ints
from weightwire.layout.slices import Selection, Slices
from weightwire.memory.base import Placement
from weightwire.memory.buffers import Buffer, BufferPool
from weightwire.memory.digests import Digests, digest_runs
from weightwire.memory.host import array_at
from weightwire.memory.patches import DENSEST
from weightwire.memory.spans import cut_out
from weightwire.memory.window import Window
from weightwire.protocol.coordinator_pb2 import Rank, Record
from weightwire.protocol.peer_pb2 import Progress
from weightwire.storage.archive import records
from weightwire.storage.archive.chain import Chain
from weightwire.storage.archive.index import Index
from weightwire.storage.archive.versions import Archive
from weightwire.storage.retrier import Retrier
from weightwire.transfer.deltas.patches import cut_from_blocks
from weightwire.transfer.discovery.lookup import VersionLookup
from weightwire.transfer.node import Node
from weightwire.transfer.origins.outside import Outside, Part
from weightwire.transfer.origins.storage_source import as_link_error
from weightwire.transfer.reading.source import Answer, Base, PatchSource

_PIECE_BYTES = 8 << 20
_LOCAL_LANES = 4
_SCRATCH_BYTES = 4 << 20
_LOOK_SECONDS = 0.5


class Archived(Outside):
    def __init__(
        self, node: Node, archive: Archive, commit: records.Commit, timeout: float
    ) -> None:
        retrier = partial(Retrier, timeout, node.settings.stall_timeout)
        self.record, self.catalog = (
            commit.record,
            archive.catalog(commit.model, commit.parts, retrier()),
        )
        scratch = BufferPool(max(node.settings.buffer_bytes // 4, 4 * _SCRATCH_BYTES), timeout or 1)
        lanes = node.settings.storage_connections if archive.vault.remote else _LOCAL_LANES

        def open_part(number: int, _: str) -> ArchiveSource:
            with as_link_error():
                return ArchiveSource(archive, commit, number, retrier(), scratch, lanes)

        alike: dict[str, list[int]] = {}
        for number, part in enumerate(commit.parts):
            alike.setdefault(part.content, []).append(number)
        manifests = archive.manifests(commit.model, commit.parts, retrier())
        self.parts = [
            Part(manifests[ranks[0]], [(_who(commit, n), partial(open_part, n)) for n in ranks])
            for ranks in alike.values()
        ]

    def confirm(self) -> None:
        """Its files never change, and every block is checked."""


class ArchiveSearch:
    """One pull's search of the archive. The version may be saved only while the pull waits."""

    def __init__(self, node: Node, timeout: float) -> None:
        self.failure = ""
        self._node, self._timeout, self._next_look = node, timeout, 0.0

    def look(self, record: Record, known: records.Commit | None) -> Archived | None:
        if self._node.archive is None or (began := time.monotonic()) < self._next_look:
            return None
        lookup = VersionLookup(self._node, self._timeout)

        def find(archive: Archive, retrier: Retrier) -> Archived | None:
            commit = known or archive.find(record.name, retrier)
            if commit is None or commit.content != record.content:
                return None
            return Archived(self._node, archive, commit, self._timeout)

        found = lookup.ask_archive(find)
        self.failure = str(lookup.archive_failure or "")
        self._next_look = time.monotonic() + max(_LOOK_SECONDS, 4 * (time.monotonic() - began))
        return found


class ArchiveSource:
    name, transport = "archive", "storage"
    progress = Progress()
    takes_long_pieces = reaches_devices = False
    gpu_piece_bytes = 0
    max_piece_bytes = portion_bytes = _PIECE_BYTES
    knows_misses = True
    densest = DENSEST

    def __init__(
        self,
        archive: Archive,
        commit: records.Commit,
        number: int,
        retrier: Retrier,
        scratch: BufferPool,
        lanes: int,
    ) -> None:
        part = commit.parts[number]
        self._chain = Chain(archive, commit.model, part, retrier)
        self._retrier, self._scratch, self._lock = retrier, scratch, threading.Lock()
        self.id, self.address, self.lanes = f"archive/{number}", archive.uri, lanes
        self.manifest, self.digest_kind = self._chain.top.manifest, self._chain.top.kind
        self.has_patches, self.latency, self.extra_bytes = part.has_delta, archive.vault.latency, 0
        self.rank = Rank(number=number, content=part.content) if commit.parts[1:] else None
        # As if its blocks lay at these addresses, so that memory's geometry serves for slices.
        address = self.manifest.blocks.first * BLOCK_BYTES
        self._placement = Placement.dense(self.manifest, address, np.zeros_like(address))

    @property
    def patching(self) -> PatchSource:
        return self

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        writing()
        self._fill(selection, window.runs)
        window.scatter()
        if isinstance(selection, Slices):
            return digest_runs(self.digest_kind, window.runs)
        return self._chain.top.digests[selection]

    def patches(self, selection: Selection, base: Base) -> Answer:
        if isinstance(selection, Slices):
            return self._patch_slices(selection, base)
        blocks, now = np.r_[selection], base.digests()
        digests = self._chain.top.digests[blocks]
        stale = np.flatnonzero(now != digests)

        def is_base(link: Index, places: Ints) -> Bools:
            assert link.delta is not None
            same: Bools = link.delta.base_digests[blocks[stale[places]]] == now[stale[places]]
            return same

        with as_link_error():
            found, nbytes = self._chain.since(blocks[stale], is_base)
        layers = dict(zip(blocks[stale].tolist(), found, strict=True))
        several = np.array([block for block, each in layers.items() if each and each[1:]], np.int64)
        joined = cut_from_blocks(
            self.manifest, layers.get, Slices.of_blocks(self.manifest, several)
        )
        made = {block: None if each is None else b"".join(each) for block, each in layers.items()}
        made |= zip(several.tolist(), joined, strict=True)
        return Answer([made.get(block, b"") for block in blocks.tolist()], digests, nbytes)

    def await_bytes(self, selection: Selection) -> None:
        """It has all of them."""

    def digests(self, selection: Selection, kind: str) -> Digests:
        if kind == self.digest_kind and not isinstance(selection, Slices):
            return self._chain.top.digests[selection]
        lengths = self._placement.extents(selection).runs[:, 1]
        scratch = np.empty(lengths.sum(), dtype=np.uint8)
        runs = np.column_stack((scratch.ctypes.data + np.cumsum(lengths) - lengths, lengths))
        self._fill(selection, runs, is_asked_for=False)
        return digest_runs(kind, runs)

    def abort(self) -> None:
        self._retrier.cancel()

    def close(self) -> None:
        """The vault's connections are kept for the next step."""

    def _patch_slices(self, slices: Slices, base: Base) -> Answer:
        patches: list[bytes | None] = [None] * len(slices.row)
        if not base.proven.any():
            return Answer(patches, None, 0)
        blocks = (proven := slices.take(base.proven)).blocks_cut_from(self.manifest)

        def is_base(link: Index, places: Ints) -> Bools:
            is_it = link.delta is not None and link.delta.base_content == base.content
            return np.full(len(places), is_it)

        with as_link_error():
            found, nbytes = self._chain.since(blocks, is_base)
        layers = dict(zip(blocks.tolist(), found, strict=True))
        made = cut_from_blocks(self.manifest, layers.get, proven)
        for place, patch in zip(np.flatnonzero(base.proven).tolist(), made, strict=True):
            patches[place] = patch
        return Answer(patches, None, nbytes)

    def _fill(self, selection: Selection, runs: Ints, *, is_asked_for: bool = True) -> None:
        with as_link_error():
            if isinstance(selection, Slices):
                with self._scratch.borrow(False, _SCRATCH_BYTES) as buffer:
                    nbytes = _Cutter(self._chain, selection, buffer).fill(self._placement, runs)
            else:
                nbytes = self._chain.read(np.r_[selection], runs)
        with self._lock:
            self.extra_bytes += nbytes - int(runs[:, 1].sum()) * is_asked_for


class _Cutter:
    """Only whole blocks have digests, so slices are cut from those, a buffer's worth at a time."""

    def __init__(self, chain: Chain, slices: Slices, buffer: Buffer) -> None:
        self._chain, self._slices, self._buffer = chain, slices, buffer
        self._blocks = slices.blocks_cut_from(chain.top.manifest)
        self._addresses: dict[int, int] = {}
        self._nbytes = 0

    def fill(self, placement: Placement, runs: Ints) -> int:
        """Returns the bytes that it read."""
        regions, rows, starts, _, _ = placement.extents(self._slices)
        for row, start, address, length in np.column_stack((rows, starts, runs)).tolist():
            for view, place in regions.parts(row, start, length):
                into = array_at(address + place, view.shape, view.word)
                cut_out(self._bytes_at, self._fits, view, into)
        return self._nbytes

    def _fits(self, start: int, end: int) -> bool:
        return end - start <= self._buffer.nbytes - 2 * BLOCK_BYTES

    @contextmanager
    def _bytes_at(self, start: int, end: int) -> Iterator[int]:
        first, last = start // BLOCK_BYTES, (end - 1) // BLOCK_BYTES
        if not {first, last} <= self._addresses.keys():
            blocks = self._blocks[self._blocks.searchsorted(first) :]
            lengths = self._chain.top.manifest.blocks.length[blocks]
            lengths = lengths[some := next(batches(lengths, self._buffer.nbytes))]
            addresses = self._buffer.address + np.cumsum(lengths) - lengths
            self._nbytes += self._chain.read(blocks[some], np.column_stack((addresses, lengths)))
            self._addresses = dict(zip(blocks[some].tolist(), addresses.tolist(), strict=True))
        yield self._addresses[first] + start % BLOCK_BYTES


def _who(commit: records.Commit, number: int) -> str:
    return f"rank {number} in the archive" if commit.parts[1:] else "the archive"
