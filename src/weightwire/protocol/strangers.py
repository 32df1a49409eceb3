"""Those who have connected or called, and have yet to say what they want."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Strangers(Generic[_T]):
    """A newcomer always gets in. When it is full, the host with the most there loses its oldest.

    So one host's flood evicts only its own, and not a reader that is merely slow.
    """

    def __init__(self, room: int, seconds: float, evict: Callable[[_T], object]) -> None:
        self._room, self._seconds, self._evict = room, seconds, evict
        self._lock = threading.Lock()
        self._waiting: dict[_T, tuple[str, float]] = {}  # The oldest first.

    def __len__(self) -> int:
        return len(self._waiting)

    def enter(self, guest: _T, host: str) -> None:
        with self._lock:
            self._waiting[guest] = host, time.monotonic() + self._seconds
            is_full = len(self._waiting) > self._room
        if is_full:
            self.evict_one()

    def leave(self, guest: _T) -> None:
        with self._lock:
            self._waiting.pop(guest, None)

    def evict_one(self) -> bool:
        """Returns whether anybody was there."""
        with self._lock:
            if not (counts := Counter(host for host, _ in self._waiting.values())):
                return False
            ((crowd, _),) = counts.most_common(1)
            guest = next(guest for guest, (host, _) in self._waiting.items() if host == crowd)
            del self._waiting[guest]
        self._evict(guest)
        return True

    def evict_the_late(self) -> float | None:
        """Returns the seconds until the next is late, if anybody is left."""
        while True:
            with self._lock:
                if not self._waiting:
                    return None
                guest, (_, deadline) = next(iter(self._waiting.items()))
                if (left := deadline - time.monotonic()) > 0:
                    return left
                del self._waiting[guest]
            self._evict(guest)
