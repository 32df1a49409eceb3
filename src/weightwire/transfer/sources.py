"""Finding a pull's sources: which version, who holds it, what has failed, and how long to go on.

A *way* is one holder over one transport. A way that fails is tried again with backoff, unless its
failure is lasting. Storage comes after every way that is worth trying right now.
"""

import logging
import random
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

from weightwire import storage
from weightwire.errors import NotFound, Unauthorized, Unavailable, WeightwireError, first_few
from weightwire.fabric.choice import rank_holders, rank_transports, why_unreachable
from weightwire.fabric.place import has_rdma, machine_id, network_id
from weightwire.layout.manifest import Manifest
from weightwire.memory.digests import SUM64
from weightwire.protocol.coordinator_pb2 import Holder, Name, Record, Version
from weightwire.protocol.directory_client import MIN_ATTEMPT_SECONDS
from weightwire.protocol.names import show, storage_content
from weightwire.protocol.peer_pb2 import Refusal
from weightwire.storage.base import Origin
from weightwire.telemetry import Stopwatch, printable
from weightwire.transfer.node import Node
from weightwire.transfer.peer import PeerSource, Refused
from weightwire.transfer.source import Source
from weightwire.transfer.stored import StorageSource
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 2.0
_STORAGE = ("", "storage")
_T = TypeVar("_T")
_Way = tuple[str, str]  # A holder's id, and a transport.


@dataclass
class _Failure:
    who: str
    error: LinkError
    attempts: int
    retry_at: float


class Sources:
    """Pins a version on entry, and closes every source on exit."""

    def __init__(
        self, node: Node, name: Name, origin: Origin | None, timeout: float, clock: Stopwatch
    ) -> None:
        self.began_writing = False
        self.coordinator_reached = True
        self.excluded: Collection[str] = ()  # Holders that serve the destination itself.
        self.digest_kind = ""  # The destination's, which says whether it is on a device.
        self._node, self._name, self._origin = node, name, origin
        self._timeout, self._clock = timeout, clock
        self._tag = ""
        self._may_pin_again = self._replaced = False
        self._open: dict[_Way, Source] = {}
        self._failures: dict[_Way, _Failure] = {}
        self._gone: set[str] = set()
        self._notes: list[str] = []
        self.note_progress()

    def __enter__(self) -> Self:
        self.version = self._pin_checkpoint(self._origin) if self._origin else self._await_version()
        self._holders = rank_holders(self.version.holders, machine_id())
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def record(self) -> Record:
        return self.version.record

    @property
    def fallbacks(self) -> list[str]:
        return self._notes + [
            f"{f.who} was passed over: {f.error}" for f in self._failures.values()
        ]

    def note_progress(self) -> None:
        self._deadline = time.monotonic() + self._timeout

    def catalog(self, *, headers_only: bool = False) -> Manifest:
        """The version's tensors. With `headers_only`, storage is not asked to fetch them."""
        if headers_only and not self._open_peer() and (origin := self._storage()):
            return origin.catalog()
        # Nothing depends on the record yet, so a newer one under this name does just as well.
        self._may_pin_again = self._origin is None
        catalog = self.until(lambda sources: sources[0].catalog if sources else None)
        self._may_pin_again = False
        return catalog

    def until(self, enough: Callable[[list[Source]], _T | None]) -> _T:
        """Open sources, best first, until `enough` makes something of those that are open."""
        while (result := enough(list(self._open.values()))) is None:
            if not self._open_peer() and not self._open_storage():
                with self._clock.during("discovery"):
                    self._wait()
        return result

    def failed(self, source: Source, error: LinkError) -> None:
        way = next(way for way, candidate in self._open.items() if candidate is source)
        self._open.pop(way).close()
        holder = next((h for h in self._holders if h.id == way[0]), Holder(address=source.address))
        self._note_failure(holder, way, error)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _await_version(self) -> Version:
        while True:
            left = self._deadline - time.monotonic()
            reply = self._node.directory.find(self._name, network_id(), self._tag, left, left)
            self._tag = reply.tag
            if reply.HasField("version"):
                return reply.version
            if time.monotonic() >= self._deadline:
                raise NotFound(
                    f"Nobody has {show(self._name)} after {self._timeout:g} s: check the names "
                    "with `weightwire status`, or publish it"
                )

    def _pin_checkpoint(self, origin: Origin) -> Version:
        record = Record(name=self._name, content=storage_content(origin.version))
        try:
            listed = self._node.directory.find(self._name, network_id(), "", 0, None).version
        except Unavailable as error:
            log.warning("%s. Going on with storage alone.", error)
            self._notes.append(f"no peer was asked: {error}")
            self.coordinator_reached = False
            return Version(record=record)
        return listed if listed.record.content == record.content else Version(record=record)

    def _ways(self) -> Iterator[tuple[Holder, _Way]]:
        """Those that may yet work, to holders that are not open."""
        taken = {holder_id for holder_id, _ in self._open}
        for holder in self._holders:
            if holder.id in taken or holder.id in self._gone or holder.id in self.excluded:
                continue
            for transport in rank_transports(
                self._node.settings.transport,
                same_machine=holder.machine == machine_id(),
                rdma=has_rdma(),
                on_device=self.digest_kind == SUM64,
            ):
                failure = self._failures.get((holder.id, transport))
                if not (failure and failure.error.lasting):
                    yield holder, (holder.id, transport)

    def _open_peer(self) -> bool:
        for holder, way in self._ways():
            now, failure = time.monotonic(), self._failures.get(way)
            if holder.id in self._gone or (failure and failure.retry_at > now):
                continue
            if now > self._deadline + MIN_ATTEMPT_SECONDS or (failure and now > self._deadline):
                continue
            transport = self._node.transports[way[1]]
            timeout = max(self._timeout, MIN_ATTEMPT_SECONDS)
            source = PeerSource(self._node, holder, transport, self.record.content, timeout)
            try:
                if why := transport.why_unusable() or why_unreachable(holder, way[1], network_id()):
                    raise LinkError(why, lasting=True)
                self._open[way] = source
                with self._clock.during("handshake"):
                    source.open()
            except LinkError as error:
                self._open.pop(way, source).close()
                self._note_failure(holder, way, error)
            else:
                return True
        return False

    def _storage(self) -> Origin | None:
        """The checkpoint, which another process's `resolve` or `load` may have pinned."""
        name = self._name
        if _STORAGE in self._failures or self.record.content != storage_content(name.version):
            return None
        if self._origin is None:
            try:
                self._origin = storage.pin_again(name.model, name.version, self._timeout)
            except WeightwireError as error:
                log.warning("%s. Only a peer can supply it.", error)
                self._note_failure(Holder(), _STORAGE, LinkError(str(error), lasting=True))
        return self._origin

    def _open_storage(self) -> bool:
        if _STORAGE in self._open or (origin := self._storage()) is None:
            return False
        with self._clock.during("wire"):  # This is where a download happens.
            self._open[_STORAGE] = StorageSource(origin, self.digest_kind)
        return True

    def _note_failure(self, holder: Holder, way: _Way, error: LinkError) -> None:
        where = f" at {holder.address}" if holder.address else ""
        who = "storage" if way == _STORAGE else printable(f"{holder.name}{where} over {way[1]}")
        attempts = self._failures[way].attempts + 1 if way in self._failures else 1
        pause = min(0.05 * 2 ** min(attempts, 10), _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
        # Without its traceback, which would keep the destination and the sockets alive.
        self._failures[way] = _Failure(
            who, error.with_traceback(None), attempts, time.monotonic() + pause
        )
        if isinstance(error, Refused) and error.reason in (Refusal.NOT_HELD, Refusal.CHANGED):
            self._gone.add(holder.id)
        log.debug("%s failed: %s", who, error)

    def _wait(self) -> None:
        """Until a way may be retried or the holders change. Raises once there is no hope."""
        self._node.require_open()
        retries = [self._failures[way].retry_at for _, way in self._ways() if way in self._failures]
        tried_all = any(h.id not in self._gone and h.id not in self.excluded for h in self._holders)
        hopeless = not retries and (
            self.began_writing or self._replaced or (tried_all and not self._open)
        )
        wake = min([self._deadline, *retries])
        if time.monotonic() < self._deadline and self._refresh(0 if hopeless else wake):
            return
        if hopeless or time.monotonic() >= self._deadline:
            raise self._explain()

    def _refresh(self, until: float) -> bool:
        """Watch the holders until then, and say whether they changed."""
        try:
            wait = until - time.monotonic()
            reply = self._node.directory.find(self._name, network_id(), self._tag, wait, None)
        except Unavailable:  # The holders that are already known may still do.
            time.sleep(min(max(until - time.monotonic(), 0), _MAX_BACKOFF_SECONDS))
            return False
        changed, self._tag = reply.tag != self._tag, reply.tag
        listed = reply.version.record
        if listed.stamp > self.record.stamp > 0 and listed.content != self.record.content:
            self._replaced = not self._may_pin_again
            if self._may_pin_again:
                self.version = reply.version
        if changed and listed.content == self.record.content:
            self._holders = rank_holders(reply.version.holders, machine_id())
        return changed

    def _explain(self) -> WeightwireError:
        failures = list(self._failures.values())
        reasons = [f"{failure.who}: {failure.error}" for failure in failures]
        if self._replaced:
            reasons.insert(0, "it has been published again with other bytes")
        elif self._open:
            reasons.insert(0, "those that answered hold only part of what is needed")
        if any(holder.id in self.excluded for holder in self._holders):
            reasons.append("this process serves it from memory that the pull would overwrite")
        why = first_few(reasons, separator="; ") or (
            f"it has had no holder for {self._timeout:g} s, so publish or load it again"
        )
        if not self._open and failures and all(_is_about_token(f.error) for f in failures):
            return Unauthorized(
                f"No holder of {show(self._name)} shares this token ({why}): give every process "
                "the same WEIGHTWIRE_TOKEN"
            )
        return Unavailable(f"No source can supply {show(self._name)}: {why}")


def _is_about_token(error: LinkError) -> bool:
    return isinstance(error, Refused) and error.reason == Refusal.UNAUTHORIZED
