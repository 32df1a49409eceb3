"""One destination being filled, and the digests of the blocks that it has.

A parcel counts only once it is checked, and is never written again after that.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache, partial

import numpy as np

from weightwire.layout.blocks import BATCH_BLOCKS, BLOCK_BYTES, LONG
from weightwire.layout.columns import Ints, ints, with_width
from weightwire.layout.ledger import Ledger
from weightwire.layout.plan import Piece, Plan, compact
from weightwire.layout.slices import Slices
from weightwire.memory.base import Extents, Memory, Placement
from weightwire.memory.buffers import MAX_SLOT_BYTES, BufferPool
from weightwire.memory.digests import XXH3, Digests
from weightwire.memory.window import Window, digest_blocks, open_window
from weightwire.transfer.deltas.patcher import Patched, Patcher
from weightwire.transfer.reading.source import OutOfReach, Source

_GPU_TO_GPU_LANES = 3  # One for each of the holder's two buffers, and one that digests.


@lru_cache(maxsize=4)
def _all_extents(plan: Plan, placement: Placement) -> Extents:
    return placement.extents(plan.wanted)


class Fill:
    def __init__(self, memory: Memory, pool: BufferPool) -> None:
        self.memory = memory
        self.dirty = False
        self.keeps_digests = False  # For one that will serve. Its readers wait for each digest.
        self.on_digests: Callable[[Ints, Digests], None] | None = None  # Told of new blocks.
        self.patcher: Patcher | None = None  # For one that may hold an earlier version.
        self._blocks = memory.manifest.blocks
        self.digests: Digests = np.zeros(len(self._blocks), dtype=np.uint64)
        self.digested = np.zeros(len(self._blocks), dtype=bool)
        self._pool = pool
        self._parcels: Ints | None = None  # Those that `_extents` are of, if not all.
        self._lock = threading.Lock()

    def want(self, ledger: Ledger, first_row: int = 0) -> None:
        """The memory has the ledger's wanted rows from `first_row` on, and perhaps not the last."""
        self.ledger, self.needs = ledger, ledger.needs
        self._rows = range(first_row, first_row + len(self.memory.manifest))

    def missing(self) -> Ints:
        """The parcels to `fetch`, under the ledger's plan."""
        if len(parcels := self.ledger.missing(self._rows)):
            plan, placement = self.ledger.plan, self.memory.placement
            if len(self._rows) == len(self.needs.wanted):
                self._parcels, self._extents = None, _all_extents(plan, placement)
            else:
                self._parcels = parcels
                self._extents = placement.extents(self._own(plan.wanted.take(parcels)))
        return parcels

    def mark_dirty(self) -> None:
        self.dirty = True

    def keep_unchanged(self, digests: Digests) -> None:
        """Count as done the blocks that still have these digests."""
        self.digests[:] = digest_blocks(self.memory, self.memory.placement.digest_kind, self._pool)
        self.digested[:] = self.digests == digests
        self.ledger.skip(np.flatnonzero(self.digested))

    def keep(self, blocks: Ints, digests: Digests) -> None:
        """Count as done these blocks, which were found to have these digests."""
        self.digests[blocks], self.digested[blocks] = digests, True
        if len(blocks):
            self.ledger.skip(blocks)

    def longest_piece(self, source: Source) -> tuple[int, int]:
        """In bytes and in parcels. Each piece costs a millisecond of Python, whatever its size."""
        nbytes = longest = self._buffered_bytes(source)
        if source.gpu_piece_bytes and self.memory.sole_device is not None:
            longest = source.gpu_piece_bytes
        elif source.takes_long_pieces and nbytes == MAX_SLOT_BYTES:
            longest = LONG * nbytes  # Whoever asks for smaller buffers gets smaller pieces.
        is_long = (
            longest > nbytes
            and self._extents.regions.needs_no_buffer(reach_devices=self._reaches(source))
            and self.ledger.plan.supply(source.manifest).is_verbatim
        )
        return (longest, LONG * BATCH_BLOCKS) if is_long else (nbytes, BATCH_BLOCKS)

    def lanes(self, source: Source) -> int:
        """Where a GPU digests, more lanes than buffers only shorten the pieces."""
        if source.portion_bytes or not self.memory.has_kernel:
            return source.lanes
        return min(source.lanes, _GPU_TO_GPU_LANES if source.gpu_piece_bytes else self._pool.slots)

    def fetch(self, source: Source, parcels: Ints) -> int:
        """Several threads do this at once, each with parcels of its own. Returns the bytes read."""
        plan, nbytes, arrived = self.ledger.plan, 0, []
        same_kind = source.digest_kind == self.memory.placement.digest_kind
        most, count = self.longest_piece(source)
        cut_up = partial(plan.pieces, source.manifest, max_bytes=most, max_count=count)
        patched = Patched()
        if self.patcher is not None:
            window_on = partial(self._window, source=source, staged=True)
            patched = self.patcher.patch(source, plan, parcels, window_on, cut_up, self.mark_dirty)
        if patched.patches and self.keeps_digests and same_kind:
            done = ints(list(patched.digests))
            digests = np.array(list(patched.digests.values()), dtype=np.uint64)
            arrived.append((plan.first_block[done[whole := plan.is_block[done]]], digests[whole]))
        pieces = cut_up(rest) if len(rest := patched.rest_of(parcels)) else ()
        for piece, digests, moved in self._read_each(pieces, source):
            nbytes += moved
            if self.keeps_digests and same_kind and piece.dtype is None:
                whole = plan.is_block[piece.parcels]
                arrived.append((plan.first_block[piece.parcels[whole]], digests[whole]))
        if patched.patches and self.patcher is not None and self.patcher.kept is not None:
            self.patcher.kept.add(plan, patched.patches)
        with self._lock:
            complete = self.ledger.finish(parcels)
        for blocks, digests in arrived:
            self.digests[blocks] = digests
            self.digested[blocks] = True
        if self.keeps_digests and len(rest := complete[~self.digested[complete]]):
            self._digest(rest)
        if self.on_digests is not None and len(complete):
            self.on_digests(complete, self.digests[complete])
        return nbytes + patched.wire_bytes

    def copy_ties(self) -> None:
        for origin, row in self.needs.copies:
            if not self.digested[self._blocks.of(np.array([row]))].all():
                self.dirty = True
                self.memory.copy_row(row, self.memory, origin)

    def digest_the_rest(self) -> None:
        self._digest(np.flatnonzero(~self.digested))

    def _read_each(
        self, pieces: Iterable[Piece], source: Source
    ) -> Iterator[tuple[Piece, Digests, int]]:
        for piece in pieces:
            if not self._extents.regions.plain or piece.dtype is not None:
                source.await_bytes(piece.held)  # With no buffer, which its own pull may need.
            try:
                done = [(piece, *self._read(piece, source, staged=False))]
            except OutOfReach:
                most, plan = self._buffered_bytes(source), self.ledger.plan
                parts = plan.pieces(source.manifest, piece.parcels, most, BATCH_BLOCKS)
                done = [(part, *self._read(part, source, staged=True)) for part in parts]
            yield from done

    def _buffered_bytes(self, source: Source) -> int:
        return min(source.max_piece_bytes, self._portion(source) or self._pool.slot_bytes)

    def _read(self, piece: Piece, source: Source, *, staged: bool) -> tuple[Digests, int]:
        with self._window(piece.parcels, source, staged, piece.dtype) as window:
            return source.read(piece.held, window, self.mark_dirty), int(window.runs[:, 1].sum())

    def _window(
        self, parcels: Ints, source: Source, staged: bool, dtype: Ints | None = None
    ) -> AbstractContextManager[Window]:
        places = parcels if self._parcels is None else self._parcels.searchsorted(parcels)
        extents, portion = self._extents.take(compact(places)), self._portion(source)
        if dtype is None:
            reach = not staged and self._reaches(source)
            return open_window(
                self.memory, extents, self._pool, reach_devices=reach, portion_bytes=portion
            )
        from weightwire.memory.casting import open_cast_window

        return open_cast_window(self.memory, extents, dtype, self._pool, portion)

    def _reaches(self, source: Source) -> bool:
        return source.reaches_devices and self.memory.is_reachable

    def _portion(self, source: Source) -> int:
        """From the host to a device the cores do the copying, so each lane should have a buffer."""
        is_from_host = source.digest_kind == XXH3 or source.transport == "storage"
        if source.portion_bytes or not is_from_host or not self.memory.placement.devices:
            return source.portion_bytes
        halvings = ((self.lanes(source) - 1) // self._pool.slots).bit_length()
        return max(self._pool.slot_bytes >> halvings, BLOCK_BYTES)

    def _own(self, wanted: Slices) -> Slices:
        width = self.memory.manifest.width
        box = with_width(wanted.offset, width, 0), with_width(wanted.shape, width, 1)
        return Slices(wanted.row - self._rows.start, *box, wanted.start, wanted.length)

    def _digest(self, blocks: Ints) -> None:
        kind = self.memory.placement.digest_kind
        self.digests[blocks] = digest_blocks(self.memory, kind, self._pool, blocks)
        self.digested[blocks] = True
