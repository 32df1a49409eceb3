"""Which coordinators may be reading their mirrors, and whether this one may.

A coordinator reads for `TRUST_SECONDS` from sending a pulse that has come back to it. A writer
waits until each other one has said that it has the write, or until the trust that it may have had
from its earlier pulses is over. A later pulse comes back after the write does. So no read that
begins after a write has returned can miss it, and no two clocks are ever compared.
"""

import logging
import math
import secrets
import threading
import time
from typing import NamedTuple

from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.mirrored.backend import PULSE
from weightwire.coordinator.stores.mirrored.formats import Pulse

log = logging.getLogger(__name__)

TRUST_SECONDS = 3.0

_MARGIN_SECONDS = 0.25
_SILENCE_SECONDS = TRUST_SECONDS + _MARGIN_SECONDS


class _Peer(NamedTuple):
    heard: float
    seen: int
    listings: int


class Presence:
    def __init__(self) -> None:
        self.name = f"{PULSE}-{secrets.token_hex(8)}"
        self.trusted_until = -math.inf
        self._changed = threading.Condition(threading.Lock())
        self._peers: dict[str, _Peer] = {}
        self._failure: StoreError | None = None
        self._is_closed = self._has_worked = False

    def check(self, patience: float = TRUST_SECONDS) -> None:
        """Before every use of the mirror."""
        if time.monotonic() >= self.trusted_until:
            self.wait_for_pulse(time.monotonic() - TRUST_SECONDS, patience, unless_failing=True)

    def wait_for_pulse(self, since: float, patience: float, *, unless_failing: bool) -> None:
        """Until the mirror has all that was written before the time `since`."""

        def is_back() -> bool:
            return self.trusted_until - TRUST_SECONDS > since

        with self._changed:
            self._changed.wait_for(
                lambda: is_back() or self._is_closed or (unless_failing and self._failure), patience
            )
            if is_back():
                return
            if self._failure is not None:
                raise type(self._failure)(*self._failure.args)
        raise StoreError(f"it has confirmed nothing for {patience:.0f} s: check its load")

    def wait_for_peers(self, position: int) -> None:
        """The caller's own mirror is at `position` already."""
        with self._changed:
            for name, first in list(self._peers.items()):
                while (peer := self._peers.get(name)) and peer.seen < position:
                    if self._is_closed:
                        raise StoreError("it is closed")
                    if not self._changed.wait(first.heard + _SILENCE_SECONDS - time.monotonic()):
                        break

    def hear_own(self, pulse: Pulse) -> None:
        with self._changed:
            if self._is_closed:
                return
            if self._failure is not None and self._has_worked:
                log.warning("The store works again")
            self.trusted_until = max(self.trusted_until, pulse.sent + TRUST_SECONDS)
            self._failure, self._has_worked = None, True
            self._changed.notify_all()

    def hear(self, name: str, pulse: Pulse) -> bool:
        """Whether its sender may lack some loose keys."""
        with self._changed:
            known = self._peers.pop(name, None)
            if not pulse.is_last:
                self._peers[name] = _Peer(time.monotonic(), pulse.seen, pulse.listings)
            self._changed.notify_all()
        return not pulse.is_last and (known is None or known.listings != pulse.listings)

    def horizon(self) -> float:
        """Every renewal that was made anywhere before this time has been heard of."""
        with self._changed:
            heard = [peer.heard - _MARGIN_SECONDS for peer in self._peers.values()]
        return min(heard, default=time.monotonic())

    def forget_silent(self) -> list[str]:
        with self._changed:
            limit = time.monotonic() - _SILENCE_SECONDS
            silent = [name for name, peer in self._peers.items() if peer.heard < limit]
            for name in silent:
                del self._peers[name]
        return silent

    def fail(self, error: StoreError) -> None:
        with self._changed:
            if self._is_closed:
                return
            if self._failure is None and self._has_worked:
                log.error("The store is failing: %s", error)
            self._failure = type(error)(*error.args)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed, self.trusted_until = True, -math.inf
            self._failure = StoreError("it is closed")
            self._changed.notify_all()
