"""Calls that wait for the store to change, at a cost that does not grow with how many wait."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cachetools import LRUCache

from weightwire.coordinator.rpc.calls import waiting
from weightwire.coordinator.stores.base import Store
from weightwire.protocol.link import MAX_WATCH_SECONDS

_REST_PER_LOOK = 3  # So that, however many watch, most of the time is left for other calls.
_MAX_REST_SECONDS = 1.0
_T = TypeVar("_T")


def watch(
    store: Store,
    prefixes: Sequence[str],
    seconds: float,
    look: Callable[[], _T],
    is_news: Callable[[_T], bool],
) -> _T:
    deadline = time.monotonic() + (min(seconds, MAX_WATCH_SECONDS) if seconds > 0 else 0)
    with store.watch(prefixes) as changed:
        began = time.monotonic()
        if is_news(answer := look()) or began >= deadline:
            return answer
        with waiting():
            while True:
                now = time.monotonic()
                rest = min(_REST_PER_LOOK * (now - began), _MAX_REST_SECONDS, deadline - now)
                time.sleep(max(rest, 0))
                if not changed.wait(deadline - time.monotonic()):
                    return answer
                changed.clear()
                began = time.monotonic()
                if is_news(answer := look()) or began >= deadline:
                    return answer


@dataclass
class _Look:
    lock: threading.Lock = field(default_factory=threading.Lock)
    began: float = float("-inf")
    answer: Any = None


class SharedLooks:
    """Those who ask one question together share an answer. It is never older than the asking."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._looks: LRUCache[Hashable, _Look] = LRUCache(64)

    def ask(self, question: Hashable, look: Callable[[], _T]) -> _T:
        asked = time.monotonic()
        with self._lock:
            shared = self._looks.setdefault(question, _Look())
        with shared.lock:
            if shared.began <= asked:
                began = time.monotonic()
                shared.answer, shared.began = look(), began
            answer: _T = shared.answer
            return answer
