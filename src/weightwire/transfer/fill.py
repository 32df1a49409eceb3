"""Filling one destination: which blocks are missing, and the lanes that fetch them.

A piece counts only once it is checked. It has one writer: after a failure, every lane has stopped
before `run` raises, and only then can another source be given what is still missing.
"""

import threading
from collections import Counter
from functools import partial

import numpy as np

from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.catalog import Needs
from weightwire.layout.columns import Ints, ints
from weightwire.layout.plan import Piece, Plan, Slices, plan_for
from weightwire.memory.base import Memory
from weightwire.memory.buffers import BufferPool
from weightwire.memory.digests import Digests
from weightwire.memory.lanes import run_lanes
from weightwire.memory.window import digest_blocks, open_window
from weightwire.telemetry import progress_listener
from weightwire.transfer.source import Source

Route = list[tuple[Source, Plan]]

_PIECES_PER_LANE = 4  # So that a small model still uses every lane, and all end together.
_MIN_PIECE_BYTES = 4 * BLOCK_BYTES


class Fill:
    def __init__(self, memory: Memory, needs: Needs, pool: BufferPool) -> None:
        self.memory = memory
        self.needs = needs
        self.dirty = False
        self.received: Counter[tuple[str, str]] = Counter()  # Bytes by (address, transport).
        self._pool = pool
        self._blocks = memory.manifest.blocks
        self._missing = np.zeros(len(self._blocks), dtype=bool)
        self._missing[self._blocks.of(needs.reads)] = True
        self._digests = np.zeros(len(self._blocks), dtype=np.uint64)
        self._digested = np.zeros(len(self._blocks), dtype=bool)
        self._lock = threading.Lock()
        self._listener = progress_listener.get()

    @property
    def missing_bytes(self) -> int:
        return int(self._blocks.length[self._missing].sum())

    def mark_dirty(self) -> None:
        self.dirty = True

    def keep_unchanged(self, digests: Digests) -> None:
        """Count as done the blocks that still have these digests."""
        now = digest_blocks(self.memory, self.memory.placement.digest_kind, self._pool)
        self._digests, self._digested = now, now == digests
        self._missing &= ~self._digested

    def leave_out(self, rows: Ints) -> None:
        """These rows are filled some other way."""
        self._missing[self._blocks.of(rows)] = False

    def route(self, sources: list[Source]) -> Route | None:
        """The sources that between them have all that is missing, if they do."""
        route, uncovered = [], self._missing.copy()
        for source in sources:
            plan = plan_for(self.needs, source.manifest)
            if (uncovered & plan.covered).any():
                route.append((source, plan))
                uncovered &= ~plan.covered
        return None if uncovered.any() else route

    def run(self, source: Source, plan: Plan) -> None:
        """Fetch whatever is missing that this source has."""
        share = max(self.missing_bytes // (source.lanes * _PIECES_PER_LANE), _MIN_PIECE_BYTES)
        pieces = plan.pieces(
            self._missing, min(share, source.max_piece_bytes, self._pool.slot_bytes)
        )
        sliced = (piece.wanted.row for piece in pieces if isinstance(piece.wanted, Slices))
        self._slices_left = Counter(row for rows in sliced for row in rows.tolist())
        # Slices rewrite their whole shard, so what an earlier source left of it counts no more.
        rewritten = self._blocks.of(ints(list(self._slices_left)))
        self._missing[rewritten], self._digested[rewritten] = True, False
        run_lanes(pieces, partial(self._fetch, source), source.lanes, source.abort)

    def copy_ties(self) -> None:
        for origin, row in self.needs.copies:
            if not self._digested[self._blocks.of(np.array([row]))].all():
                self.dirty = True
                self.memory.copy_row(row, self.memory, origin)

    def digests(self) -> Digests:
        """The table to serve from: the source's digests where they apply, else fresh ones."""
        rest = np.flatnonzero(~self._digested)
        kind = self.memory.placement.digest_kind
        self._digests[rest] = digest_blocks(self.memory, kind, self._pool, rest)
        return self._digests

    def _fetch(self, source: Source, piece: Piece) -> None:
        reach = source.reaches_devices
        with open_window(self.memory, piece.wanted, self._pool, reach_devices=reach) as window:
            digests = source.read(piece.held, window, self.mark_dirty)
        with self._lock:
            self._count(source, piece, digests)

    def _count(self, source: Source, piece: Piece, digests: Digests) -> None:
        self.received[source.address, source.transport] += piece.nbytes
        if isinstance(piece.wanted, Slices):
            rows = piece.wanted.row.tolist()
            self._slices_left.subtract(rows)
            self.leave_out(ints([row for row in set(rows) if not self._slices_left[row]]))
        else:
            self._missing[piece.wanted] = False
            if source.digest_kind == self.memory.placement.digest_kind:
                self._digests[piece.wanted] = digests
                self._digested[piece.wanted] = True
        if self._listener is not None:
            total = self.memory.manifest.nbytes
            self._listener(total - self.missing_bytes, total)
