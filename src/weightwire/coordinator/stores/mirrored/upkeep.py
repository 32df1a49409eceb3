"""The threads that keep a mirror true: they follow, pulse, expire and delete."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.mirrored.backend import (
    ENTRY,
    PULSE,
    Backend,
    Change,
    Listing,
    role_of,
)
from weightwire.coordinator.stores.mirrored.entries import Entries
from weightwire.coordinator.stores.mirrored.formats import Pulse
from weightwire.coordinator.stores.mirrored.loose import LooseStore
from weightwire.coordinator.stores.mirrored.presence import Presence
from weightwire.coordinator.stores.mirrored.values import parts_of
from weightwire.coordinator.stores.watches import Watches

log = logging.getLogger(__name__)

ORPHAN_SECONDS = 600.0

_EXPIRY_SECONDS = 0.1
_DELETION_SECONDS = 0.5
_RETRY_SECONDS = (0.05, 2.0)
_RENEWALS_PER_PULSE = 30_000
_CLOSING_SECONDS = 2.0


class Upkeep:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.watches, self.presence = Watches(), Presence()
        self.entries = Entries(backend.now, self.watches.wake)
        self.loose = LooseStore(self.presence, self.watches)
        self.position = self._listings = 0
        self.lost_at = float("-inf")
        self._pulses: dict[str, int] = {}  # The position of each that the server has.
        self._litter: dict[str, int | None] = {}  # Names to delete, if at that position.
        self._is_following = self._has_pulsed = False
        self._urged, self._closed = threading.Event(), threading.Event()
        self.pulse_now = self._urged.set
        self._threads = [
            threading.Thread(target=self._keep_up, args=[job], name="weightwire-store", daemon=True)
            for job in (self._pulse, self._follow, self._expire, self._delete)
        ]
        for thread in self._threads:
            thread.start()

    def discard(self, parts: Sequence[str]) -> None:
        self._litter.update(dict.fromkeys(parts))

    def close(self) -> None:
        self.presence.close()
        self._closed.set()
        self.pulse_now()
        self.watches.wake(None)
        deadline = time.monotonic() + (_CLOSING_SECONDS if self._has_pulsed else 0)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        self._backend.close()

    def _keep_up(self, job: Callable[[], None]) -> None:
        """A thread that a client library's bug ended would leave the store dead, and silent."""
        while not self._closed.is_set():
            try:
                return job()
            except Exception as error:
                log.exception("The store has met a fault")
                self.presence.fail(StoreError(f"it has met a fault ({type(error).__name__})"))
            self._closed.wait(_RETRY_SECONDS[1])

    def _follow(self) -> None:
        pause = _RETRY_SECONDS[0]
        while True:
            began = time.monotonic()
            try:
                with closing(self._backend.follow()) as stream:
                    for news in stream:
                        if self._closed.is_set():
                            return
                        if isinstance(news, Change):
                            self._apply(news)
                        elif news is not None:
                            self._reload(news)
                        elif not self._is_following:
                            self._is_following = True
                            self.pulse_now()
            except StoreError as error:
                self.presence.fail(error)
            finally:
                self._is_following = self._is_following and self._closed.is_set()
            if time.monotonic() - began > _RETRY_SECONDS[1]:
                pause = _RETRY_SECONDS[0]
            if self._closed.wait(random.uniform(pause / 2, pause)):
                return
            pause = min(2 * pause, _RETRY_SECONDS[1])

    def _apply(self, change: Change) -> None:
        role = role_of(change.name)
        if role == PULSE:
            self._hear(change)
        is_awaited = role == ENTRY and self.entries.apply(change)
        self.position = change.position
        if is_awaited:
            self.pulse_now()

    def _reload(self, listing: Listing) -> None:
        if self.entries.are_lost_from(listing.objects):
            self.lost_at = time.monotonic()
        self.entries.reload([c for c in listing.objects if role_of(c.name) == ENTRY])
        known, self._pulses = self._pulses, {}
        for change in listing.objects:
            if role_of(change.name) == PULSE and known.get(change.name) == change.position:
                self._pulses[change.name] = change.position
            elif role_of(change.name) == PULSE and change.name != self.presence.name:
                self._hear(change)
        self.position = listing.position
        self._listings += 1

    def _hear(self, change: Change) -> None:
        if change.data is None:
            # Others delete it only after our silence. So somebody is deleting all, one by one.
            if change.name == self.presence.name and time.monotonic() < self.presence.trusted_until:
                self.lost_at = time.monotonic()
            self._pulses.pop(change.name, None)
            return
        self._pulses[change.name] = change.position
        try:
            pulse = Pulse.decode(change.data)
        except ValueError:
            log.warning("The store's object %r is damaged, and is ignored", change.name)
            return
        if change.name == self.presence.name:
            if time.monotonic() >= self.presence.trusted_until:
                self.entries.reprieve()
            self.loose.hear_own(pulse.sent)
            self.presence.hear_own(pulse)
            return
        self.entries.hear(pulse.renewed)
        self.loose.hear(change.name, pulse.loose)
        if self.presence.hear(change.name, pulse):
            self.loose.send_again()
        if pulse.is_last:
            self.loose.inherit([change.name])
            self._litter[change.name] = change.position

    def _pulse(self) -> None:
        while not self._closed.is_set():
            self._urged.clear()
            began = time.monotonic()
            # One that cannot see writes stays silent, or every writer would wait for it.
            if self._is_following and not self._send(is_last=False):
                self._closed.wait(self._backend.pulse_seconds)
            if not self._closed.is_set():
                self._urged.wait(began + self._backend.pulse_seconds - time.monotonic())
        if self._has_pulsed and self._is_following and self._send(is_last=True):
            with suppress(StoreError):
                self._backend.write(self.presence.name, None, None)

    def _send(self, *, is_last: bool) -> bool:
        sent = time.monotonic()
        renewed = self.entries.take_renewed(_RENEWALS_PER_PULSE)
        loose, has_more = self.loose.take_unsent(sent)
        pulse = Pulse(sent, self.position, self._listings, is_last, renewed, loose)
        try:
            self._backend.write(self.presence.name, pulse.encode(), None)
        except StoreError as error:
            self.presence.fail(error)
            self.entries.send_again(renewed)
            self.loose.send_again()
            return False
        self._has_pulsed = True
        if has_more or len(renewed) == _RENEWALS_PER_PULSE:
            self.pulse_now()
        return True

    def _expire(self) -> None:
        was_trusted = False
        while not self._closed.wait(_EXPIRY_SECONDS):
            is_trusted = time.monotonic() < self.presence.trusted_until
            if was_trusted and not is_trusted:
                self.watches.wake(None)
            if was_trusted := is_trusted:
                if silent := self.presence.forget_silent():
                    self.entries.reprieve()  # Its holders need time to find another coordinator.
                    self.loose.inherit(silent)
                    self._litter.update({n: at for n in silent if (at := self._pulses.get(n))})
                horizon = self.presence.horizon()
                self.entries.expire(horizon)
                self.loose.expire(horizon)

    def _delete(self) -> None:
        """What cannot be deleted now is tried again, or found as an orphan."""
        suspects: set[str] = set()
        looked = time.monotonic()
        while not self._closed.wait(_DELETION_SECONDS * random.uniform(0.5, 1)):
            with suppress(StoreError):
                self.presence.check()
                for name, position, stored in self.entries.expired():
                    self.presence.check()
                    if self._backend.write(name, None, position):
                        self.discard(parts_of(stored.form, stored.body))
                while self._litter and not self._closed.is_set():
                    name, over = self._litter.popitem()
                    self._backend.write(name, None, over)
                if time.monotonic() - looked > ORPHAN_SECONDS:
                    # Twice in a row, because parts are written before the entry that names them.
                    looked = time.monotonic()
                    unnamed = set(self._backend.list_parts()) - self.entries.parts()
                    self.discard(list(unnamed & suspects))
                    suspects = unnamed
