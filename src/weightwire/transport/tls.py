"""A channel inside TLS.

OpenSSL sees only buffers, and a plain channel carries its records. So deadlines, `abort` and forked
children are those of a plain channel, and one system call moves many records. The handshake is part
of the first send or receive, and so can be aborted too.

Python's `ssl` encrypts a whole batch in one call, but gives up the GIL to decrypt each record of
16 KiB. A busy process therefore takes short turns meanwhile.
"""

import socket
import ssl
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, cast

from weightwire.layout.columns import Ints
from weightwire.memory import gil, syscalls
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.protocol import greeting, tls_verdicts
from weightwire.transport.batches import in_batches
from weightwire.transport.channel import Channel, LinkError, Silence

_RECORD_BYTES = 16 << 10
_MAX_SEALED_RECORD = _RECORD_BYTES + 256
_GATHER_BYTES, _HEAR_BYTES = 1 << 20, 512 << 10  # They stay in the CPU's cache until the cipher.
# Smaller, for a `MemoryBIO` never shrinks. A holder keeps hundreds, and a reader thousands.
_SEAL_BYTES, _FEED_BYTES = 256 << 10, 48 << 10


class Distrusted(LinkError):
    """The two ends do not agree on TLS, or on a certificate."""

    def __init__(self, verdict: tls_verdicts.Verdict) -> None:
        super().__init__(str(verdict), lasting=True)
        self.verdict = verdict


class TlsChannel(Channel):
    """`name` is what the other end's certificate must have. The listening end gives none.

    After the handshake, one thread may send while another receives.
    """

    is_encrypted = True

    def __init__(
        self, sock: socket.socket, patience: float, context: ssl.SSLContext, name: str | None
    ) -> None:
        super().__init__(sock, patience)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, name is None, name)
        self._name, self._is_secure = name, False
        self._unfed = memoryview(b"")
        self._turn = threading.Lock()

    def send_bytes(self, data: bytes, payload: Ints | None = None) -> None:
        if payload is not None:
            return super().send_bytes(data, payload)
        with self._speaking(len(data)):
            self._seal(memoryview(data))

    def send_runs(self, runs: Ints) -> None:
        with self._speaking(syscalls.total(runs)):
            for batch in in_batches(runs, _GATHER_BYTES):
                self._seal(batch)

    def receive_into(self, runs: Ints) -> None:
        views = (ADDRESS_SPACE[address : address + length] for address, length in runs.tolist())
        self._open(views, syscalls.total(runs), None)

    def has_news(self, seconds: float = 0) -> bool:
        with self._turn:
            is_buffered = self._unfed or self._incoming.pending or self._tls.pending()
        return bool(is_buffered) or super().has_news(seconds)

    def _fill(self, view: memoryview, patience: float | None) -> None:
        self._open([view], len(view), patience)

    @contextmanager
    def _speaking(self, nbytes: int) -> Iterator[None]:
        try:
            if not self._is_secure:
                self._shake_hands()
            with gil.in_short_turns() if nbytes > _RECORD_BYTES else nullcontext():
                yield
        except OSError as error:
            raise self._explain(error) from None

    def _seal(self, view: memoryview) -> None:
        while view:
            with self._turn:
                view = view[self._tls.write(view[:_SEAL_BYTES]) :]
            self._flush()

    def _flush(self) -> None:
        with self._turn:
            records = self._outgoing.read()
        super().send_bytes(records)

    def _open(self, views: Iterable[memoryview], total: int, patience: float | None) -> None:
        """One flat loop, for it runs for every record and every tensor."""
        done, read, incoming = 0, cast(Any, self._tls.read), self._incoming
        with self._speaking(total), self._turn:
            silence = Silence(patience or self.patience)
            for view in views:
                while view:
                    if self._unfed and incoming.pending < _MAX_SEALED_RECORD:
                        self._feed(_FEED_BYTES)
                    try:
                        if not (moved := read(len(view), view)):
                            raise LinkError("it closed the connection")
                        done, view = done + moved, view[moved:]
                    except ssl.SSLWantReadError:
                        silence.check(done)
                        self._turn.release()
                        try:
                            self._hear(total - done)
                        finally:
                            self._turn.acquire()

    def _feed(self, count: int) -> None:
        self._incoming.write(self._unfed[:count])
        self._unfed = self._unfed[count:] or memoryview(b"")  # An empty view would keep its bytes.

    def _hear(self, missing: int) -> None:
        """Waits for a while, and for no more bytes than are sure to come."""
        if self._unfed:
            return
        sure = min(missing - 2 * _RECORD_BYTES, _HEAR_BYTES)
        count, flags = (sure, socket.MSG_WAITALL) if sure > 0 else (3 * _RECORD_BYTES, 0)
        with suppress(BlockingIOError):
            if not (records := self.socket.recv(count, flags)):
                raise LinkError("it closed the connection")
            self._unfed = memoryview(records)

    def _shake_hands(self) -> None:
        silence, has_heard = Silence(self.patience), False
        while not self._is_secure:
            try:
                self._tls.do_handshake()
                self._is_secure = True
            except ssl.SSLWantReadError:
                self._flush()
            except ssl.SSLError:
                self._part(self._outgoing.read())
                raise
            while not (self._is_secure or self._unfed):
                silence.check(0)
                self._hear(0)
            if not has_heard and not tls_verdicts.is_tls(self._unfed):
                self._part(greeting.NEEDS_TLS if self._name is None else b"")
                raise Distrusted(tls_verdicts.PLAIN_THERE)
            has_heard = True
            self._feed(len(self._unfed))
        self._flush()

    def _part(self, last_words: bytes) -> None:
        """Closing with bytes unread would reset the connection, and might lose those words."""
        with suppress(OSError, LinkError):
            super().send_bytes(last_words)
            if self._name is None:
                self.socket.shutdown(socket.SHUT_WR)
                self.socket.recv(4 * _RECORD_BYTES)

    def _explain(self, error: OSError) -> LinkError:
        if not isinstance(error, ssl.SSLError):
            return LinkError(f"the connection failed: {error.strerror}")
        if verdict := tls_verdicts.verdict_on(error, self._name):
            return Distrusted(verdict)
        return LinkError(f"TLS failed ({tls_verdicts.reason_of(error)})")
