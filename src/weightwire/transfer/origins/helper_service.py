"""Reading the origin for another reader, as one of its helpers.

The bytes pass through a buffer and never touch this pull's destination, so the two readers need not
have the same layout. Each read starts a chain of digests, as any first read of storage does.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from weightwire.errors import WeightwireError
from weightwire.layout.slices import Selection
from weightwire.memory import syscalls
from weightwire.memory.base import Memory
from weightwire.memory.buffers import NoFreeBuffer
from weightwire.memory.digests import XXH3, digest_runs
from weightwire.memory.window import Window
from weightwire.protocol import greeting, selections
from weightwire.protocol.peer_pb2 import Data, Open, Opened, Progress, Refusal, Reply, Request
from weightwire.storage.reading.cells import MAX_CELL_BYTES, Cells, Head
from weightwire.storage.reading.stored import Stored
from weightwire.storage.retrier import Retrier
from weightwire.telemetry import metrics
from weightwire.transfer.serving.relay import Relay
from weightwire.transfer.serving.session import HolderContext, Refuse
from weightwire.transport.base import Transport
from weightwire.transport.channel import Channel

if TYPE_CHECKING:
    from weightwire.transfer.origins.storage_source import PinnedOrigin

TRANSPORTS = ("local", "tcp")  # NIXL would have to register each buffer, and is no faster here.
SPARE, OWNED = "/origin", "/ranges"
"""Either follows a reader's id, to name its service. A head opens one for each kind of work."""

_PATIENCE_STALLS = 2  # After that the other reader would do better to try for itself.
_REFUSED_STALLS = 6  # An origin that answers with errors probably does so to everybody.
_SIGNS_PER_STALL = 5
_BUSY = Reply(not_yet=Progress(receiving=True))
_T = TypeVar("_T")


class HelperService:
    """Open from the start of one pull until both it and those whom it helps are over."""

    def __init__(
        self,
        helper_services: dict[str, "HelperService"],
        relay: Relay,
        content: str,
        pinned: "PinnedOrigin",
        cells: Cells,
    ) -> None:
        self._helper_services, self._relay, self._content = helper_services, relay, content
        self._pinned, self._cells = pinned, cells
        self._lock, self._users = threading.Lock(), 1
        helper_services.update({relay.id + role: self for role in (SPARE, OWNED)})

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for role in (SPARE, OWNED):
                    del self._helper_services[self._relay.id + role]
                self._pinned.rest()

    def serve(self, channel: Channel, request: Open, context: HolderContext, proof: bytes) -> None:
        with self._admitting(request), self._cells.in_use(), ExitStack() as stack:
            stall = context.settings.stall_timeout
            session = _HelperSession(
                channel, context, context.transports[request.transport], self._cells
            )
            stored = session.wait_for(
                lambda: self._pinned.origin().open(), _PATIENCE_STALLS * stall
            )
            if request.holder_id.endswith(OWNED):
                session.head = stack.enter_context(self._cells.joined_by(request.pull_id, stored))
            opened = Opened(
                proof=proof,
                manifest_digest=stored.manifest.digest,
                digest_kind=XXH3,
                max_piece_bytes=session.portion_bytes,
                accepted=True,
            )
            channel.send(Reply(opened=opened))
            limit, patience = greeting.MAX_REQUEST_BYTES, context.settings.timeout
            while not (asked := channel.receive(Request, limit, patience)).leave:
                if self._relay.drained:
                    raise Refuse(Refusal.NOT_HELD, "it is being drained")
                session.answer(asked, stored)

    @contextmanager
    def _admitting(self, request: Open) -> Iterator[None]:
        if request.transport not in TRANSPORTS:
            raise Refuse(Refusal.UNSUPPORTED, "it does not pass storage on over this transport")
        is_ours = (request.model, request.content) == (self._relay.model, self._content)
        with self._lock:
            if not self._users or self._relay.drained or not is_ours:
                raise Refuse(Refusal.NOT_HELD, "it is no longer reading the version")
            self._users += 1
        try:
            yield
        finally:
            self.leave()


class _HelperSession:
    def __init__(
        self, channel: Channel, context: HolderContext, transport: Transport, cells: Cells
    ) -> None:
        self._channel, self._shop, self._transport, self._cells = channel, context, transport, cells
        self.portion_bytes = min(MAX_CELL_BYTES, context.pool.slot_bytes)
        self.head: Head | None = None

    def answer(self, request: Request, stored: Stored) -> None:
        try:
            if request.manifest == stored.manifest.digest:
                self._channel.send(Reply(manifest=stored.manifest.encoded))
            elif request.HasField("read"):
                selection = selections.decode(request.read, stored.manifest)
                span, overlaps = stored.span(selection), request.wanted_by_others
                turn = self.head and self._cells.turn(self.head, *span, overlaps=overlaps)
                with turn or nullcontext(True) as is_due:  # Before it takes a buffer from another.
                    if is_due:
                        self._read(stored, selection, overlaps)
                    else:
                        self._channel.send(_BUSY)
            elif request.HasField("verify"):
                self._channel.send(Reply(intact=True))  # It keeps nothing that could have changed.
            else:
                raise ValueError("it is of a kind that only a holder answers")
        except NoFreeBuffer:
            self._channel.send(_BUSY)
        except ValueError as error:
            raise Refuse(Refusal.UNSUPPORTED, f"it cannot answer the request, as {error}") from None

    def wait_for(
        self, work: Callable[[], _T], seconds: float, stop: Callable[[], None] | None = None
    ) -> _T:
        """Show signs of life meanwhile. With `stop`, the work is over before this returns."""
        results: list[_T] = []
        failures: list[BaseException] = []

        def run() -> None:
            try:
                results.append(work())
            except BaseException as error:  # noqa: BLE001  It is raised below.
                failures.append(error)

        thread = threading.Thread(target=run, name="weightwire-session", daemon=True)
        deadline = time.monotonic() + seconds
        pause = min(self._shop.settings.stall_timeout / _SIGNS_PER_STALL, 0.2)
        thread.start()
        try:
            thread.join(pause)
            while thread.is_alive():
                if time.monotonic() > deadline:
                    raise Refuse(Refusal.NOT_HELD, f"storage gave it nothing for {seconds:g} s")
                self._channel.send(_BUSY)
                self._channel.receive(Request, greeting.MAX_REQUEST_BYTES)  # The same one again.
                thread.join(pause)
        finally:
            if stop is not None and thread.is_alive():
                stop()
                thread.join()
        if failures and isinstance(failures[0], WeightwireError):
            raise Refuse(Refusal.NOT_HELD, f"on its side {failures[0]}")
        if failures:
            raise failures.pop()
        return results.pop()

    def _read(self, stored: Stored, selection: Selection, keep_all: bool) -> None:
        settings, extents = self._shop.settings, stored.placement.extents(selection)
        stall = settings.stall_timeout
        retrier = Retrier(_REFUSED_STALLS * stall, stall, _PATIENCE_STALLS * stall)
        retrier.obeys_for = settings.timeout
        with self._shop.pool.borrow(False, self.portion_bytes) as buffer:
            everything = np.arange(len(extents.runs), dtype=np.int64)
            window = Window(Memory(stored.placement, []), extents, everything, buffer, 0)
            parts = [slice(0, len(everything))]
            read = partial(
                stored.read, selection, window.runs, parts, retrier, self._cells, keep_all=keep_all
            )
            began = time.monotonic()
            self.wait_for(read, settings.timeout, retrier.cancel)
            digests, lent = digest_runs(XXH3, window.runs), self._transport.one_sided
            waited = time.monotonic() - began
            data = Data(digests=digests.tobytes(), lent=lent, waited_seconds=waited)
            self._transport.send(self._channel, data, window)
            metrics.served_bytes.add(self._transport.name, amount=syscalls.total(window.runs))
            if lent:
                self._channel.receive(Request, greeting.MAX_OPEN_BYTES)
