"""The reader's side of the conversation with one holder, over one transport."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np

from weightwire.errors import InvalidInput
from weightwire.fabric.bypass import COMPLETE
from weightwire.fabric.delta_cost import densest_that_pays
from weightwire.layout.manifest import Manifest
from weightwire.layout.slices import Selection, Slices, count_of
from weightwire.memory import syscalls
from weightwire.memory.device_buffers import CannotShare
from weightwire.memory.digests import KINDS, SUM64, Digests
from weightwire.memory.landing import Landing
from weightwire.memory.window import Window
from weightwire.protocol import peer_pb2, selections
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.protocol.peer_pb2 import Data, Open, Opened, Progress, Reply, Request
from weightwire.telemetry import metrics, printable
from weightwire.transfer.node import Node
from weightwire.transfer.reading.connections import Connection
from weightwire.transfer.reading.handshake import Refused, ask, hear_greeting, shake_hands
from weightwire.transfer.reading.source import (
    Answer,
    Base,
    Garbled,
    NotYet,
    OutOfReach,
    PatchSource,
    Stuck,
)
from weightwire.transport.base import AskAgain, Transport, Unreadable
from weightwire.transport.channel import Channel, LinkError


class PeerSource:
    """Opens one channel at first, and another whenever a read finds all of them busy.

    Channels come from the client's idle connections where there are any, and go back there.
    """

    knows_misses = False

    def __init__(
        self,
        node: Node,
        holder: Holder,
        transport: Transport,
        model: str,
        content: str,
        timeout: float,
        key: Sequence[int] = (),
    ) -> None:
        self.id, self.name, self.address = holder.id, holder.name, holder.address
        self.transport = transport.name
        self.lanes = transport.lanes()
        self.progress = Progress()
        self.latency = float("inf")
        self.answered = self.wanted_by_others = False
        self.portion_bytes = 0
        self.detours: dict[str, None] = {}  # Why its bytes came a slower way than they should.
        self._node, self._holder, self._transport = node, holder, transport
        self._timeout = timeout
        self._patience = min(node.settings.stall_timeout, timeout)
        self._request = Open(
            holder_id=holder.id,
            model=model,
            content=holder.rank.content or content,
            transport=transport.name,
            pull_id=secrets.token_bytes(16),
            key=key,
        )
        self._lock = threading.Lock()
        self._aborted = False
        self._way = transport.name, holder.address, holder.local_socket
        self._channels: set[Channel] = set()
        self._connections: dict[Channel, Connection] = {}
        self._idle: list[Channel] = []
        self._moved_at = time.monotonic()

    @property
    def patching(self) -> PatchSource | None:
        """The other transports move memory faster than it can be compared."""
        return None if self._transport.one_sided else self

    @property
    def densest(self) -> float:
        return densest_that_pays(min(self._node.history.rate_from(self.address), self._upload_rate))

    def open(self, seconds: float, on_catalog: Callable[[Manifest], None]) -> None:
        channel, opened = self._dial(seconds)
        if opened.digest_kind not in KINDS:
            raise LinkError(
                "its digests are of a later kind: upgrade weightwire here", lasting=True
            )
        self.digest_kind = opened.digest_kind
        self.max_piece_bytes = opened.max_piece_bytes
        self.takes_long_pieces = opened.takes_long_pieces
        self.has_patches, self._upload_rate = opened.has_patches, opened.upload_rate or math.inf
        # xxh3 needs the bytes in host memory, so for a device they pass through a buffer anyway.
        self.reaches_devices = self._transport.reaches_devices and self.digest_kind == SUM64
        self._asks_for_gpu = self._transport.shares_gpu_buffers and self.digest_kind == SUM64
        self.gpu_piece_bytes = max(opened.max_gpu_piece_bytes, 0) if self._asks_for_gpu else 0
        self.reaches_devices |= bool(self.gpu_piece_bytes)
        self.manifest = self._manifest(channel, opened.manifest_digest)
        self.progress = opened.progress
        if opened.catalog_digest:  # Now, so that we plan while a relay is still planning too.
            on_catalog(self._manifest(channel, opened.catalog_digest))
        if not opened.accepted:
            ask(channel, Request(vouch=True), "ready", self._require_movement)
        self._idle.append(channel)

    def await_bytes(self, selection: Selection) -> None:
        if any(mark.front_bytes != COMPLETE for mark in self.progress.line[:1]):
            with self._channel() as channel:
                ask(channel, Request(expect=selections.encode(selection)), "ready", self._give_way)

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        wanted = selections.encode(selection)
        timing = self._node.history.timing(self.address, syscalls.total(window.runs))
        with self._channel() as channel, timing if self.patching else nullcontext():
            landing = Landing(window, self.digest_kind)
            while (expected := self._land(channel, selection, wanted, landing, writing)) is None:
                pass
            wrong = np.flatnonzero(landing.finish() != expected)
            if len(wrong):
                metrics.digest_failures.add(self.transport)
                self._transport.start_afresh(serving=False)  # As the holder is about to.
                self._ask(channel, Request(verify=wanted), "intact")  # It withdraws if at fault.
                raise Garbled(
                    f"the bytes of {window.name_at(int(wrong[0]))!r} failed their check, though "
                    "its copy is intact: suspect the network, or another writer of the destination",
                    lasting=self._transport.one_sided,  # Then the addresses are the likely cause.
                )
        return expected

    def patches(self, selection: Selection, base: Base) -> Answer:
        request = Request(patch=selections.encode(selection), densest=self.densest)
        if isinstance(selection, Slices):
            limits = selection.nbytes(self.manifest)
        else:
            limits = self.manifest.blocks.length[selection]
        with self._channel() as channel:
            head = ask(channel, request, "patches", self._give_way).patches
            self._moved_at, self.progress = time.monotonic(), head.progress
            is_whole = len(head.lengths) == len(head.digests) == limits.nbytes
            lengths = np.frombuffer(head.lengths if is_whole else b"", dtype=np.int64)
            if not is_whole or (lengths > limits).any():
                channel.abort()  # There is no telling where the next message starts.
                self.has_patches = False
                self.detours["its delta was refused, for the sizes that it claims"] = None
                return Answer([None] * len(limits), None, 0)
            ends = np.cumsum(lengths.clip(0)).tolist()
            body = channel.receive_bytes(ends[-1])
        spans = zip(ends, lengths.tolist(), strict=True)
        patches = [None if length < 0 else body[end - length : end] for end, length in spans]
        return Answer(patches, np.frombuffer(head.digests, dtype=np.uint64), len(body))

    def digests(self, selection: Selection, kind: str) -> Digests:
        with self._channel() as channel:
            request = Request(digest=selections.encode(selection), digest_kind=kind)
            return _digests_in(self._ask(channel, request, "data").data, selection)

    def abort(self) -> None:
        with self._lock:
            self._aborted = True
            for channel in self._channels.difference(self._idle):
                channel.abort()

    def close(self) -> None:
        self.abort()
        with self._lock:
            channels, self._channels, self._idle = self._channels, set(), []
        for channel in channels:
            self._transport.part_with(channel)
            try:
                if not channel.aborted:
                    channel.send(Request(leave=True))
                    self._node.connections.keep(self._way, self._connections[channel])
                    continue
            except LinkError:
                pass  # It has gone, and so needs no farewell.
            channel.close()

    def _land(
        self,
        channel: Channel,
        selection: Selection,
        wanted: peer_pb2.Selection,
        landing: Landing,
        writing: Callable[[], None],
    ) -> Digests | None:
        """Returns the holder's digests, or `None` if the bytes must be asked for again."""
        window = landing.window
        request = Request(
            read=wanted,
            wanted_by_others=self.wanted_by_others,
            on_gpu=self._asks_for_gpu and not window.is_on_host and window.gpu is not None,
            reader=self._transport.reader_for(window.memory),
        )
        if not request.on_gpu and not self._transport.reaches_devices and window.has_device_runs:
            raise OutOfReach
        asked_at = time.monotonic()
        data = ask(channel, request, "data", self._give_way).data
        self._moved_at, self.progress = time.monotonic(), data.progress
        self.latency = min(self.latency, self._moved_at - asked_at - data.waited_seconds)
        if data.why_not_on_gpu and request.on_gpu:
            self._go_through_host(printable(data.why_not_on_gpu[:500]))
            return None
        expected: Digests | None = _digests_in(data, selection)
        writing()
        try:
            if detour := self._transport.receive(channel, data, landing):
                self.detours[detour] = None
        except AskAgain:
            expected = None
        except CannotShare as error:
            if not request.on_gpu:
                raise LinkError(str(error), lasting=True) from None
            self._go_through_host(str(error))
            expected = None
        except Unreadable:
            self._ask(channel, Request(verify=wanted), "intact")
            raise
        if data.lent:
            channel.send(Request(done=True))
        return expected

    def _go_through_host(self, why: str) -> None:
        self._asks_for_gpu = False
        self.detours[f"the bytes pass through host memory, as {why}"] = None

    @contextmanager
    def _channel(self) -> Iterator[Channel]:
        with self._lock:
            if self._aborted:
                raise LinkError("it was given up")
            channel = self._idle.pop() if self._idle else None
        if channel is None:
            channel, _ = self._dial(min(self._node.settings.dial_timeout, self._patience))
        try:
            yield channel
        except (NotYet, OutOfReach):
            self._idle.append(channel)
            raise
        if not channel.aborted:  # Nor after a failure, which may leave it in mid-message.
            self._idle.append(channel)

    def _dial(self, seconds: float) -> tuple[Channel, Opened]:
        if (kept := self._node.connections.take(self._way)) is not None:
            self._own(kept.channel).set_patience(seconds / 4)
            try:
                return self._open_over(kept)
            except LinkError as error:
                if self._aborted or isinstance(error, Refused | Stuck):
                    raise
                # It has restarted, or something on the way has forgotten the connection.
                self._node.connections.forget(self._way)
        began = time.monotonic()
        channel = self._own(self._transport.dial(self._holder, seconds))
        # Before any bytes queue on the link, this is the truest round trip that there will be.
        latency = time.monotonic() - began
        return self._open_over(Connection(channel, hear_greeting(channel), latency))

    def _own(self, channel: Channel) -> Channel:
        with self._lock:
            self._channels.add(channel)
            if self._aborted:
                channel.abort()
        return channel

    def _open_over(self, connection: Connection) -> tuple[Channel, Opened]:
        def not_yet(progress: Progress) -> None:
            self.answered = True
            self._require_movement(progress)

        channel, nonce, latency = self._connections[connection.channel] = connection
        self.latency = min(self.latency, latency)
        keys = self._node.directory.secrets_for(self._request.model)
        reply = shake_hands(channel, nonce, keys, self._request, "opened", not_yet)
        self.answered = True
        channel.set_patience(self._patience)
        return channel, reply.opened

    def _manifest(self, channel: Channel, digest: bytes) -> Manifest:
        if (manifest := self._node.known_manifest(digest)) is None:
            encoded = self._ask(channel, Request(manifest=digest), "manifest").manifest
            try:
                manifest = Manifest.decode(encoded)
            except InvalidInput as error:
                raise LinkError(f"its manifest is refused ({error})", lasting=True) from None
            if manifest.digest != digest:
                metrics.digest_failures.add(self.transport)
                raise LinkError("its manifest failed its check", lasting=True)
            self._node.remember_manifest(manifest)
        return manifest

    def _ask(self, channel: Channel, request: Request, kind: str) -> Reply:
        deadline = time.monotonic() + self._timeout

        def not_yet(_: Progress) -> None:
            if time.monotonic() > deadline:
                raise LinkError(f"it had no free buffer for {self._timeout:g} s")

        return ask(channel, request, kind, not_yet)

    def _give_way(self, progress: Progress) -> None:
        self._require_movement(progress)
        raise NotYet

    def _require_movement(self, progress: Progress) -> None:
        """Only the first reader below a standstill gives up, or a whole chain would scatter."""
        now, before, self.progress = time.monotonic(), self.progress, progress
        if progress.receiving or progress.line[:1] != before.line[:1]:
            self._moved_at = now
        elif now - self._moved_at > self._patience:
            raise Stuck(f"it answered, but had nothing to send for {self._patience:.3g} s")


def _digests_in(data: Data, selection: Selection) -> Digests:
    if len(data.digests) != 8 * count_of(selection):
        raise LinkError("it sent the wrong number of digests", lasting=True)
    return np.frombuffer(data.digests, dtype=np.uint64)
