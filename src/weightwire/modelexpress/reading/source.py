"""One stock peer as a source of a pull."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from weightwire.addresses import is_private_to_host
from weightwire.layout.blocks import aligned, batches
from weightwire.layout.slices import Selection
from weightwire.memory.base import Placement
from weightwire.memory.buffers import MAX_SLOT_BYTES, NoFreeBuffer
from weightwire.memory.digests import SUM64, Digests, digest_runs
from weightwire.memory.landing import Landing
from weightwire.memory.regions import HOST
from weightwire.memory.window import Window
from weightwire.modelexpress.protocol.tables import Agent, Table
from weightwire.modelexpress.reading.cutter import Cutter
from weightwire.protocol.coordinator_pb2 import Rank
from weightwire.protocol.peer_pb2 import Progress
from weightwire.transfer.node import Node
from weightwire.transfer.reading.source import NotYet, OutOfReach
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl_foreign import ForeignAgent

_SCRATCH_BYTES = 4 << 20


class StockSource:
    transport = "nixl"
    progress = Progress()
    max_piece_bytes = MAX_SLOT_BYTES
    takes_long_pieces, gpu_piece_bytes = False, 0
    patching = None
    rank: Rank | None = None
    portion_bytes = 0
    latency = 0.0

    def __init__(
        self,
        node: Node,
        who: tuple[str, str],
        agent: Agent,
        table: Table,
        vouch: Callable[[], None],
        digest_kind: str,
    ) -> None:
        """`vouch` raises `LinkError` unless the peer's bytes have stood still until now."""
        self.id, (self.name, self.address) = f"stock {agent.name}", who
        self.manifest, self.digest_kind = table.manifest, digest_kind
        self._node, self._table, self._vouch = node, table, vouch
        self._is_audited = any(table.digests)
        self.lanes = 1 if self._is_audited else node.nixl.lanes()
        self.reaches_devices = digest_kind == SUM64 and not self._is_audited
        self._placement = Placement.dense(table.manifest, table.address, table.address)
        runs = np.column_stack((table.address, table.manifest.own_bytes))
        patience = node.settings.stall_timeout
        self._agent = ForeignAgent(
            node.nixl, agent.name, agent.metadata, runs, table.device, patience
        )
        self._cutter = Cutter(self._agent, table)

    @property
    def extra_bytes(self) -> int:
        return self._cutter.extra_bytes

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        extents, ours = self._placement.extents(selection), window.devices
        is_run = extents.regions.contiguous[extents.row] & (not self._is_audited)
        if not is_run.all() and (ours != HOST).any():
            raise OutOfReach
        landing = Landing(window, self.digest_kind)
        self._vouch()
        self._reach(window)
        with ExitStack() as borrowed:
            if not is_run.all():
                # From the half that serves, for the window may hold the last buffer of the other.
                lent = self._node.serving_pool.borrow(False, _SCRATCH_BYTES)
                try:
                    scratch = borrowed.enter_context(lent)
                except NoFreeBuffer:
                    raise NotYet from None
                self._cutter.audit(extents.shard, scratch)
            writing()
            for part in landing:
                if len(runs := part.start + np.flatnonzero(is_run[part])):
                    theirs = extents.runs[runs, 0], self._table.device[extents.shard[runs]]
                    here, lengths = (window.runs[runs, 0], ours[runs]), extents.runs[runs, 1]
                    self._agent.read(window.memory, window.buffer, here, theirs, lengths)
                if len(rest := part.start + np.flatnonzero(~is_run[part])):
                    self._cutter.cut(extents, rest, window.runs[rest, 0], scratch, window)
        self._vouch()
        return landing.finish()

    def await_bytes(self, selection: Selection) -> None:
        """It has all its own."""

    def digests(self, selection: Selection, kind: str) -> Digests:
        extents, digests = self._placement.extents(selection), []
        lengths, copy = extents.runs[:, 1], np.empty(_SCRATCH_BYTES, dtype=np.uint8)
        with self._node.pool.borrow(False, _SCRATCH_BYTES) as scratch:
            self._cutter.audit(extents.shard, scratch)
            for batch in batches(lengths, len(copy)):
                room = aligned(lengths[batch])
                addresses = copy.ctypes.data + np.cumsum(room) - room
                self._cutter.cut(extents, np.arange(len(lengths))[batch], addresses, scratch, None)
                digests.append(digest_runs(kind, np.column_stack((addresses, lengths[batch]))))
        self._cutter.extra_bytes += int(lengths.sum())
        return np.concatenate(digests)

    def abort(self) -> None:
        self._agent.aborted = True

    def close(self) -> None:
        self._agent.close()

    def _reach(self, window: Window) -> None:
        try:
            self._agent.reach(window.memory)
        except LinkError as error:
            settings = self._node.settings
            if settings.token or settings.insecure or is_private_to_host(self.address):
                raise
            raise LinkError(f"{error} (other hosts need `token` or `insecure`)") from None
