"""One stock peer as a source. It takes no part in a read, so all the cutting is done here.

Its digests, where it has any, are of whole shards. A shard is then first read through, which checks
it and gives the digests of its blocks. Every block that is read later must match those.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.layout.columns import Ints, ints
from weightwire.layout.slices import Selection
from weightwire.memory.base import Extents, Memory, Placement
from weightwire.memory.buffers import MAX_SLOT_BYTES, Buffer, NoFreeBuffer
from weightwire.memory.digests import SUM64, XXH3, Digests, digest_runs
from weightwire.memory.host import ADDRESS_SPACE, array_at
from weightwire.memory.landing import Landing
from weightwire.memory.regions import HOST, View
from weightwire.memory.spans import cut_out
from weightwire.memory.window import Window
from weightwire.modelexpress.protocol.digest import ShardDigest
from weightwire.modelexpress.protocol.tables import Agent, Table
from weightwire.protocol.peer_pb2 import Progress
from weightwire.transfer.node import Node
from weightwire.transfer.source import NotYet, OutOfReach
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl_foreign import ForeignAgent

_SCRATCH_BYTES = 4 << 20
_GAP_BYTES = 4096  # A gap shorter than this costs less to read than a descriptor to leave it out.
_MAX_RUNS = 8192  # In one request.


class StockSource:
    transport = "nixl"
    progress = Progress()
    max_piece_bytes = MAX_SLOT_BYTES
    takes_long_pieces = False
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
        self.extra_bytes = 0
        self._node, self._table, self._vouch = node, table, vouch
        self._is_audited = any(table.digests)
        self.lanes = 1 if self._is_audited else node.nixl.lanes()
        self.reaches_devices = digest_kind == SUM64 and not self._is_audited
        self._placement = Placement.dense(table.manifest, table.address, table.address)
        self._audits: dict[int, Digests] = {}
        runs = np.column_stack((table.address, table.manifest.own_bytes))
        patience = node.settings.stall_timeout
        self._agent = ForeignAgent(
            node.nixl, agent.name, agent.metadata, runs, table.device, patience
        )

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        extents, ours = self._placement.extents(selection), window.devices
        is_run = extents.regions.contiguous[extents.row] & (not self._is_audited)
        if not is_run.all() and (ours != HOST).any():
            raise OutOfReach
        landing = Landing(window, self.digest_kind)
        with ExitStack() as borrowed:
            scratch = None if is_run.all() else borrowed.enter_context(self._scratch(extents))
            self._vouch()
            self._agent.reach(window.memory)
            writing()
            for part in landing:
                if len(runs := part.start + np.flatnonzero(is_run[part])):
                    theirs = extents.runs[runs, 0], self._table.device[extents.shard[runs]]
                    here, lengths = (window.runs[runs, 0], ours[runs]), extents.runs[runs, 1]
                    self._agent.read(window.memory, window.buffer, here, theirs, lengths)
                for place in (part.start + np.flatnonzero(~is_run[part])).tolist():
                    assert scratch is not None
                    self._cut(extents, place, int(window.runs[place, 0]), scratch, window)
        self._vouch()
        return landing.finish()

    def await_bytes(self, selection: Selection) -> None:
        """It has all its own."""

    def digests(self, selection: Selection, kind: str) -> Digests:
        extents, block = self._placement.extents(selection), np.empty(BLOCK_BYTES, dtype=np.uint8)
        digests = []
        with self._scratch(extents, patiently=True) as scratch:
            for place, length in enumerate(extents.runs[:, 1].tolist()):
                self._cut(extents, place, block.ctypes.data, scratch, None)
                self.extra_bytes += length
                digests.append(digest_runs(kind, ints([(block.ctypes.data, length)])))
        return np.concatenate(digests)

    def abort(self) -> None:
        self._agent.aborted = True

    def close(self) -> None:
        self._agent.close()

    @contextmanager
    def _scratch(self, extents: Extents, *, patiently: bool = False) -> Iterator[Buffer]:
        """From the half that serves, for the window may hold the last buffer of the other."""
        pool = self._node.pool if patiently else self._node.serving_pool
        with ExitStack() as borrowed:
            try:
                scratch = borrowed.enter_context(pool.borrow(False, _SCRATCH_BYTES))
            except NoFreeBuffer:
                if patiently:
                    raise
                raise NotYet from None
            for row in set(extents.shard.tolist()) - self._audits.keys():
                if self._table.digests[row]:
                    self._audits[row] = self._audit(row, scratch)
            yield scratch

    def _audit(self, row: int, scratch: Buffer) -> Digests:
        digest, size, blocks = ShardDigest(), int(self.manifest.own_bytes[row]), []
        step = scratch.nbytes - scratch.nbytes % BLOCK_BYTES
        for start in range(0, size, step):
            length = min(step, size - start)
            blocks.append(self._blocks_into(scratch, row, start, length))
            digest.update(ADDRESS_SPACE[scratch.address : scratch.address + length])
        if digest.hexdigest() != self._table.digests[row].lower():
            raise self._changed(row)
        return np.concatenate(blocks)

    def _cut(
        self, extents: Extents, place: int, address: int, scratch: Buffer, window: Window | None
    ) -> None:
        """Put one parcel at a host address. With a `window` that has it, NIXL may write there."""
        row, length = int(extents.shard[place]), int(extents.runs[place, 1])
        base, size = int(self._table.address[row]), int(self.manifest.own_bytes[row])
        step = BLOCK_BYTES if row in self._audits else 1

        def widened(start: int, end: int) -> tuple[int, int]:
            low = (start - base) // step * step
            return low, min(-((base - end) // step) * step, size) - low

        def fits(start: int, end: int) -> bool:
            return widened(start, end)[1] <= scratch.nbytes

        for view, at in extents.regions.parts(
            extents.row[place], int(extents.start[place]), length
        ):
            if window is not None and row not in self._audits and (runs := _sparse_runs(view)):
                self._read_runs(window.memory, window.buffer, address + at, row, *runs)
                continue
            packed = array_at(address + at, view.shape, view.word)
            cut_out(partial(self._span, scratch, row, widened), fits, view, packed)
            self.extra_bytes -= packed.nbytes

    @contextmanager
    def _span(
        self,
        scratch: Buffer,
        row: int,
        widened: Callable[[int, int], tuple[int, int]],
        start: int,
        end: int,
    ) -> Iterator[int]:
        (low, length), base = widened(start, end), int(self._table.address[row])
        if row in self._audits:
            digests, first = self._blocks_into(scratch, row, low, length), low // BLOCK_BYTES
            if (digests != self._audits[row][first : first + len(digests)]).any():
                raise self._changed(row)
        else:
            self._read_runs(None, scratch, scratch.address, row, ints([base + low]), length)
            self.extra_bytes += length
        yield scratch.address + start - base - low

    def _blocks_into(self, scratch: Buffer, row: int, start: int, length: int) -> Digests:
        self._read_runs(
            None, scratch, scratch.address, row, self._table.address[[row]] + start, length
        )
        self.extra_bytes += length
        starts = np.arange(0, length, BLOCK_BYTES)
        lengths = np.minimum(length - starts, BLOCK_BYTES)
        return digest_runs(XXH3, np.column_stack((scratch.address + starts, lengths)))

    def _read_runs(
        self, memory: Memory | None, buffer: Buffer | None, to: int, row: int, at: Ints, size: int
    ) -> None:
        """Runs of one size, which land end to end on the host."""
        for first in range(0, len(at), _MAX_RUNS):
            theirs = at[first : first + _MAX_RUNS]
            ours = to + size * np.arange(first, first + len(theirs))
            here, lengths = (ours, np.full_like(ours, HOST)), np.full_like(ours, size)
            there = theirs, np.full_like(ours, self._table.device[row])
            self._agent.read(memory, buffer, here, there, lengths)

    def _changed(self, row: int) -> LinkError:
        return LinkError(
            f"the bytes of {self.manifest.names[row]!r} do not match its digest: suspect that it "
            "went on training before the version was released",
            lasting=True,
        )


def _sparse_runs(view: View) -> tuple[Ints, int] | None:
    """The addresses and size of a view's runs, if they lie far enough apart to be read singly."""
    axes = [(n, stride) for n, stride in zip(view.shape, view.strides, strict=True) if n > 1]
    size, span = view.word, view.word + sum((n - 1) * stride for n, stride in axes)
    while axes and axes[-1][1] == size:
        size *= axes.pop()[0]
    count = int(np.prod([n for n, _ in axes]))
    if span - count * size < (count - 1) * _GAP_BYTES:
        return None
    addresses = ints([view.address])
    for n, stride in axes:
        addresses = (addresses[:, None] + stride * np.arange(n)).ravel()
    return addresses, size
