"""A client's idle slots. One that is in use belongs to its holding alone."""

import threading
from typing import TYPE_CHECKING

from cachetools import LRUCache

from weightwire.protocol.coordinator_pb2 import Name

if TYPE_CHECKING:
    from weightwire.memory.slots import Slot

_MAX_IDLE = 4
_Key = tuple[str, str, str]


class Staging:
    """Keeps one for each model, variant and verb, which is enough for two versions to alternate."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._idle: LRUCache[_Key, Slot] | None = LRUCache(_MAX_IDLE)

    def borrow(self, name: Name, verb: str) -> "Loan":
        from weightwire.memory.slots import Slot

        with self._lock:
            key = name.model, name.variant, verb
            slot = None if self._idle is None else self._idle.pop(key, None)
        return Loan(self, key, slot or Slot(self._device))

    def take_back(self, key: _Key, slot: "Slot") -> None:
        with self._lock:
            if self._idle is not None:
                self._idle[key] = slot

    def close(self) -> None:
        with self._lock:
            self._idle = None


class Loan:
    def __init__(self, staging: Staging, key: _Key, slot: "Slot") -> None:
        self._staging, self._key, self._slot = staging, key, [slot]

    @property
    def slot(self) -> "Slot":
        return self._slot[0]

    def give_back(self) -> None:
        """Once nobody is served from it. Safe to repeat."""
        if (slot := self.keep()) is not None:
            self._staging.take_back(self._key, slot)

    def keep(self) -> "Slot | None":
        """Take the slot for good, unless it has been given back."""
        try:
            return self._slot.pop()
        except IndexError:
            return None
