"""One destination being filled: which blocks are missing, and the digests of those that are not.

A block counts only once it is checked, and is never written again after that.
"""

from collections.abc import Iterable

import numpy as np

from weightwire.layout.catalog import Needs
from weightwire.layout.columns import Ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import Plan, Slices, plan_for
from weightwire.memory.base import Memory
from weightwire.memory.buffers import BufferPool
from weightwire.memory.digests import Digests
from weightwire.memory.window import digest_blocks, open_window
from weightwire.transfer.source import Source


class Fill:
    def __init__(self, memory: Memory, pool: BufferPool) -> None:
        self.memory = memory
        self.dirty = False
        self.digests_as_it_goes = False  # For a relay, whose readers wait for each digest.
        self._blocks = memory.manifest.blocks
        self.digests: Digests = np.zeros(len(self._blocks), dtype=np.uint64)
        self.digested = np.zeros(len(self._blocks), dtype=bool)
        self._pool = pool
        self._missing = np.zeros(len(self._blocks), dtype=bool)
        self._plans: dict[Manifest, Plan] = {}

    def want(self, needs: Needs) -> None:
        self.needs = needs
        self._missing[needs.order] = True

    def missing(self) -> tuple[Ints, Ints]:
        """The blocks to read, in order, and their lengths."""
        blocks = self.needs.order[self._missing[self.needs.order]]
        return blocks, self._blocks.length[blocks]

    def mark_dirty(self) -> None:
        self.dirty = True

    def keep_unchanged(self, digests: Digests) -> None:
        """Count as done the blocks that still have these digests."""
        self.digests[:] = digest_blocks(self.memory, self.memory.placement.digest_kind, self._pool)
        self.digested[:] = self.digests == digests
        self._missing &= ~self.digested

    def leave_out(self, rows: Ints) -> None:
        """These rows are filled some other way."""
        self._missing[self._blocks.of(rows)] = False

    def plan(self, held: Manifest) -> Plan:
        if held not in self._plans:
            self._plans[held] = plan_for(self.needs, held)
        return self._plans[held]

    def may_gain_from(self, held: Manifest | None) -> bool:
        return held is None or bool((self._missing & self.plan(held).covered).any())

    def is_covered_by(self, sources: Iterable[Source]) -> bool:
        uncovered = self._missing.copy()
        for source in sources:
            uncovered &= ~self.plan(source.manifest).covered
        return not uncovered.any()

    def max_piece_bytes(self, source: Source) -> int:
        return min(source.max_piece_bytes, self._pool.slot_bytes)

    def fetch(self, source: Source, blocks: Ints) -> None:
        """Several threads do this at once, each with blocks of its own."""
        memory, kind = self.memory, self.memory.placement.digest_kind
        arrived, fresh = [], source.digest_kind != kind
        for piece in self.plan(source.manifest).pieces(blocks, self.max_piece_bytes(source)):
            if not memory.placement.regions.plain:
                source.await_bytes(piece.held)  # With no buffer, which its own pull may need.
            reach = source.reaches_devices
            with open_window(memory, piece.wanted, self._pool, reach_devices=reach) as window:
                digests = source.read(piece.held, window, self.mark_dirty)
            if isinstance(piece.wanted, Slices):
                fresh = True
            else:
                arrived.append((piece.wanted, digests))
        if not fresh:
            for wanted, digests in arrived:
                self.digests[wanted] = digests
            self.digested[blocks] = True
        elif self.digests_as_it_goes:
            self._digest(blocks)
        self._missing[blocks] = False

    def copy_ties(self) -> None:
        for origin, row in self.needs.copies:
            if not self.digested[self._blocks.of(np.array([row]))].all():
                self.dirty = True
                self.memory.copy_row(row, self.memory, origin)

    def digest_the_rest(self) -> None:
        self._digest(np.flatnonzero(~self.digested))

    def _digest(self, blocks: Ints) -> None:
        kind = self.memory.placement.digest_kind
        self.digests[blocks] = digest_blocks(self.memory, kind, self._pool, blocks)
        self.digested[blocks] = True
