"""Reading parts of a stock peer's shards that are not single runs, or that must be checked.

The peer takes no part in a read, so the cutting is done here, in a scratch buffer. Its digests are
of whole shards. So a shard that has one is first *audited*: read through, which checks it and gives
the digests of its blocks. Every block that is read later must match those.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from weightwire.layout.blocks import BLOCK_BYTES, aligned, batches
from weightwire.layout.columns import Ints, distinct, ints, spread
from weightwire.memory.base import Extents, Memory
from weightwire.memory.buffers import Buffer
from weightwire.memory.digests import XXH3, Digests, digest_runs
from weightwire.memory.host import ADDRESS_SPACE, array_at
from weightwire.memory.regions import HOST, View
from weightwire.memory.spans import fitting_parts, span_of
from weightwire.memory.window import Window
from weightwire.modelexpress.protocol.digest import ShardDigest
from weightwire.modelexpress.protocol.tables import Table
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl_foreign import ForeignAgent

_GAP_BYTES = 4096  # A gap shorter than this costs less to read than a descriptor to leave it out.
_MAX_RUNS = 8192  # In one request.


class _Span(NamedTuple):
    row: int
    start: int  # In its shard.
    length: int
    view: View
    into: np.ndarray


class Cutter:
    """One that has digests is for one thread at a time."""

    def __init__(self, agent: ForeignAgent, table: Table) -> None:
        self.extra_bytes = 0  # Read, and not asked for.
        self._agent, self._table, self._blocks = agent, table, table.manifest.blocks
        self._addresses, self._sizes = table.address.tolist(), table.manifest.own_bytes.tolist()
        self._has_digest = np.array(list(map(bool, table.digests)), dtype=bool)
        self._is_due = self._has_digest.copy()
        self._audits: Digests = np.zeros(len(self._blocks), dtype=np.uint64)

    def audit(self, rows: Ints, scratch: Buffer) -> None:
        rows, digest = distinct(rows[self._is_due[rows]]), ShardDigest()
        blocks, numbers = self._blocks, self._blocks.of(rows)
        for batch in batches(blocks.length[numbers], scratch.nbytes):
            some = numbers[batch]
            runs = self._fetch(scratch, blocks.row[some], blocks.start[some], blocks.length[some])
            self._audits[some] = digest_runs(XXH3, runs)
            for row, start, address, length in np.column_stack(
                (blocks.row[some], blocks.start[some], runs)
            ).tolist():
                digest.update(ADDRESS_SPACE[address : address + length])
                if start + length == self._sizes[row]:
                    if digest.hexdigest() != self._table.digests[row].lower():
                        raise self._changed(row)
                    self._is_due[row], digest = False, ShardDigest()

    def cut(
        self, extents: Extents, places: Ints, to: Ints, scratch: Buffer, window: Window | None
    ) -> None:
        """Put audited parcels at host addresses. NIXL may write to those of a `window` itself."""
        spans, runs, count = list[_Span](), list[Ints](), 0
        columns = (extents.shard, extents.row, extents.start, extents.runs[:, 1])
        for row, region, start, length, address in np.column_stack(
            [*(column[places] for column in columns), to]
        ).tolist():
            for view, at in extents.regions.parts(region, start, length):
                if window and not self._has_digest[row] and (sparse := _sparse_runs(view)):
                    theirs, size = sparse
                    ours = address + at + size * np.arange(len(theirs))
                    runs.append(np.column_stack(np.broadcast_arrays(ours, theirs, size, row)))
                    count += len(theirs)
                else:
                    into = array_at(address + at, view.shape, view.word)
                    spans += self._spans(row, view, into, scratch.nbytes)
            if window and count >= _MAX_RUNS:
                self._read(window.memory, window.buffer, np.concatenate(runs))
                runs, count = [], 0
        if window and runs:
            self._read(window.memory, window.buffer, np.concatenate(runs))
        if spans:
            self._cut_spans(spans, scratch)

    def _spans(self, row: int, view: View, into: np.ndarray, room: int) -> Iterator[_Span]:
        widened = partial(self._widened, row)
        for part, packed in fitting_parts(lambda *span: widened(*span)[1] <= room, view, into):
            yield _Span(row, *widened(*span_of(part)), part, packed)

    def _widened(self, row: int, start: int, end: int) -> tuple[int, int]:
        """To whole blocks, where they can be checked: a start in the shard, and a length."""
        step, base = BLOCK_BYTES if self._has_digest[row] else 1, self._addresses[row]
        low = (start - base) // step * step
        return low, min(-((base - end) // step) * step, self._sizes[row]) - low

    def _cut_spans(self, spans: list[_Span], scratch: Buffer) -> None:
        rows, starts, lengths = ints([span[:3] for span in spans]).T
        for batch in batches(lengths, scratch.nbytes):
            runs = self._fetch(scratch, rows[batch], starts[batch], lengths[batch])
            self._compare(rows[batch], starts[batch], runs)
            for (row, start, _, view, into), at in zip(
                spans[batch], runs[:, 0].tolist(), strict=True
            ):
                into[...] = array_at(at + view.address - self._addresses[row] - start, *view[1:])
                self.extra_bytes -= into.nbytes

    def _compare(self, rows: Ints, starts: Ints, runs: Ints) -> None:
        counts = -(-runs[:, 1] // BLOCK_BYTES) * self._has_digest[rows]
        if counts.any():
            numbers = spread(self._blocks.first[rows] + starts // BLOCK_BYTES, counts)
            addresses = np.repeat(runs[:, 0] - starts, counts) + self._blocks.start[numbers]
            found = digest_runs(XXH3, np.column_stack((addresses, self._blocks.length[numbers])))
            if len(wrong := numbers[found != self._audits[numbers]]):
                raise self._changed(int(self._blocks.row[wrong[0]]))

    def _fetch(self, scratch: Buffer, rows: Ints, starts: Ints, lengths: Ints) -> Ints:
        """Returns where each stretch lies in the scratch buffer, as a run."""
        ours = scratch.address + np.cumsum(aligned(lengths)) - aligned(lengths)
        theirs = self._table.address[rows] + starts
        self._read(None, scratch, np.column_stack((ours, theirs, lengths, rows)))
        self.extra_bytes += int(lengths.sum())
        return np.column_stack((ours, lengths))

    def _read(self, memory: Memory | None, buffer: Buffer | None, runs: Ints) -> None:
        """Each has our host address, theirs, a length and a row."""
        for first in range(0, len(runs), _MAX_RUNS):
            ours, theirs, lengths, rows = runs[first : first + _MAX_RUNS].T
            here, there = (ours, np.full_like(ours, HOST)), (theirs, self._table.device[rows])
            self._agent.read(memory, buffer, here, there, lengths)

    def _changed(self, row: int) -> LinkError:
        return LinkError(
            f"the bytes of {self._table.manifest.names[row]!r} do not match its digest: suspect "
            "that it went on training before the version was released",
            lasting=True,
        )


def _sparse_runs(view: View) -> tuple[Ints, int] | None:
    """The addresses and size of a view's runs, if they lie far enough apart to be read singly."""
    axes = [(n, stride) for n, stride in zip(view.shape, view.strides, strict=True) if n > 1]
    size, (start, end) = view.word, span_of(view)
    while axes and axes[-1][1] == size:
        size *= axes.pop()[0]
    count = math.prod(n for n, _ in axes)
    if end - start - count * size < (count - 1) * _GAP_BYTES:
        return None
    addresses = ints([view.address])
    for n, stride in axes:
        addresses = (addresses[:, None] + stride * np.arange(n)).ravel()
    return addresses, size
