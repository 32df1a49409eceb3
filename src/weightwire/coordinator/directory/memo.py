"""What a coordinator has lately done in its store, and need not do again yet."""

import threading
from typing import Generic, TypeVar

import xxhash
from cachetools import TTLCache

MAX_REMEMBERED = 100_000

_T = TypeVar("_T")


class Memo(Generic[_T]):
    """Forgetting costs only time. It keeps digests of keys, as a name can be long."""

    def __init__(self, seconds: float) -> None:
        self._lock = threading.Lock()
        self._values: TTLCache[int, _T] = TTLCache(MAX_REMEMBERED, seconds)

    def get(self, key: str) -> _T | None:
        digest = xxhash.xxh3_128_intdigest(key.encode())
        with self._lock:
            try:
                return self._values[digest]
            except KeyError:
                return None

    def put(self, key: str, value: _T) -> None:
        digest = xxhash.xxh3_128_intdigest(key.encode())
        with self._lock:
            self._values[digest] = value
