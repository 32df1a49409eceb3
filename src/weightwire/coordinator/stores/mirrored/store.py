"""The store contract, on a backend and its mirror."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from weightwire.coordinator.stores.base import ABSENT, Entry, Store, StoreError
from weightwire.coordinator.stores.mirrored.backend import Backend, Misconfigured
from weightwire.coordinator.stores.mirrored.entries import Row, Sighting
from weightwire.coordinator.stores.mirrored.formats import Form, Stored, name_of
from weightwire.coordinator.stores.mirrored.upkeep import Upkeep
from weightwire.coordinator.stores.mirrored.values import Values, parts_of
from weightwire.errors import InvalidInput, Unavailable

MAX_KEY_BYTES = 256 << 10

_OPENING_SECONDS = 120.0  # For listing a large store. A server that is silent fails sooner.
_WRITE_SECONDS = 10.0
_CHECK_SECONDS = 0.25
_CONCURRENT_WRITES = 16


@dataclass
class _Turn:
    """The threads that write one key do so one by one, and know of the last new revision."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    began: float = float("-inf")
    written: Stored | None = None
    position: int = 0


class MirroredStore:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._values = backend, Values(backend)
        self._upkeep = upkeep = Upkeep(backend)
        self._entries, self._presence = upkeep.entries, upkeep.presence
        self.watch = upkeep.watches.watch
        self._turns: WeakValueDictionary[str, _Turn] = WeakValueDictionary()
        self._turns_lock = threading.Lock()
        self._slots = threading.Semaphore(_CONCURRENT_WRITES)
        try:
            self._presence.check(_OPENING_SECONDS)
        except StoreError as error:
            self.close()
            kind = InvalidInput if isinstance(error, Misconfigured) else Unavailable
            raise kind(f"The store cannot be opened: {error}") from None

    @property
    def loose(self) -> Store:
        return self._upkeep.loose

    @property
    def lost_at(self) -> float:
        return self._upkeep.lost_at

    def get(self, key: str) -> Entry | None:
        self._presence.check()
        row = self._entries.get(key)
        return None if row is None else row.plain or self._unpack(row)

    def list(self, prefix: str) -> Sequence[Entry]:
        self._presence.check()
        rows = self._entries.under(prefix)
        return [entry for row in rows if (entry := row.plain or self._unpack(row))]

    def swap(self, key: str, revision: int | None, value: bytes | None, ttl: float = 0) -> bool:
        self._presence.check()
        if value is None:
            return self._change(key, lambda now: None if _is_at(now, revision) else False)
        if len(key.encode()) > MAX_KEY_BYTES:
            raise InvalidInput(f"The names in a record are limited to {MAX_KEY_BYTES:,} bytes")
        packed, has_parts = self._values.pack(value), False

        def edit(now: Stored | None) -> Stored | bool:
            nonlocal has_parts
            if now is not None and packed.is_value_of(now):
                if revision is not None and not now.origin <= revision <= now.revision:
                    return False
                return now._replace(revision=now.revision + 1, ttl=ttl)
            if not _is_at(now, revision):
                return False
            if packed.form is Form.PARTS and not has_parts:
                self._values.write_parts(packed)
                has_parts = True
            # Random, so that no revision repeats after a deletion, or after the server's loss.
            first = secrets.randbits(62) + 1
            return Stored(key, first, first, ttl, 0, packed.form, packed.body)

        if not (is_done := self._change(key, edit)) and has_parts:
            self._upkeep.discard(parts_of(packed.form, packed.body))
        return is_done

    def renew(self, key: str, ttl: float) -> bool:
        self._presence.check()
        if (is_live := self._entries.renew(key, ttl)) is not None:
            return is_live
        return self._change(key, lambda now: now is not None and now._replace(ttl=ttl))

    def close(self) -> None:
        self._upkeep.close()

    def _unpack(self, row: Row) -> Entry | None:
        stored = row.stored
        if (value := self._values.unpack(stored.form, stored.body)) is not None:
            return Entry(stored.key, value, stored.revision)
        # Either it has just been replaced, and this waits to hear of that, or its value is lost.
        self.swap(stored.key, stored.revision, None)
        return self.get(stored.key)

    def _change(self, key: str, edit: Callable[[Stored | None], Stored | bool | None]) -> bool:
        """`edit` gives what is to replace the live entry: `None` deletes, and `False` refuses."""
        name, began, position = name_of(key), time.monotonic(), None
        deadline = began + _WRITE_SECONDS
        with self._turns_lock:
            turn = self._turns.setdefault(key, _Turn())
        with _within(deadline, turn.lock):
            while position is None:
                self._presence.check()
                with self._entries.sight(name) as seen:
                    now = seen.row.stored if seen.row and seen.is_live else None
                    if isinstance(new := edit(now), bool):
                        return False
                    if new is None and now is None:
                        return True
                    if new and turn.began > began and _is_repeat(new, turn.written):
                        position = turn.position
                        break
                    attempted = time.monotonic()
                    new = new and new._replace(written=self._backend.now())
                    position = self._write(name, new, seen, deadline)
                    if position is not None and new and now and new.revision != now.revision:
                        turn.began, turn.written, turn.position = attempted, new, position
        self._presence.wait_for_peers(position)
        return True

    def _write(self, name: str, new: Stored | None, seen: Sighting, deadline: float) -> int | None:
        """Returns a position of the mirror that includes it, or `None` if another came first."""
        data = None if new is None else new.encode()
        with _within(deadline, self._slots):
            seen.is_written = True
            is_done = self._backend.write(name, data, seen.position)
        # Either way the object has changed since it was seen.
        while not seen.changed.wait(_CHECK_SECONDS):
            self._presence.check()
            if time.monotonic() > deadline:
                raise StoreError(f"it has not confirmed a write in {_WRITE_SECONDS:.0f} s")
        if not is_done:
            self._upkeep.pulse_now()  # The mirror took the winner's write for ours.
            return None
        old = seen.row and seen.row.stored
        if old and old.form is Form.PARTS and not (new and new.body == old.body):
            self._upkeep.discard(parts_of(old.form, old.body))
        if seen.change is not None and seen.change.data == data:
            return seen.change.position
        # A listing came in between, or another made the key and deleted it before this write.
        since = time.monotonic()
        self._upkeep.pulse_now()
        self._presence.wait_for_pulse(since, deadline - since, unless_failing=False)
        return self._upkeep.position


def _is_at(now: Stored | None, revision: int | None) -> bool:
    return revision in (None, ABSENT if now is None else now.revision)


def _is_repeat(new: Stored, written: Stored | None) -> bool:
    """A thousand holders that announce at once all rewrite one record. One write serves them."""
    return written is not None and (new.origin, new.ttl) == (written.origin, written.ttl)


@contextmanager
def _within(deadline: float, lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
    left = deadline - time.monotonic()
    if left <= 0 or not lock.acquire(timeout=left):
        raise StoreError(f"a write has waited {_WRITE_SECONDS:.0f} s for others: check its load")
    try:
        yield
    finally:
        lock.release()
