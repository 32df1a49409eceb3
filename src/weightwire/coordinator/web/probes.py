"""Health and readiness. Anybody may ask, so they say one word, and cost the store little."""

import math
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

from weightwire.coordinator.keys import key_of
from weightwire.coordinator.stores.base import Store, StoreError
from weightwire.transport.http import Response

_FRESH_SECONDS = 1.0
_PATIENCE_SECONDS = 2.0
_YES = Response(b"ok\n")
_NO = Response(b"not ready\n", status=HTTPStatus.SERVICE_UNAVAILABLE)


class Probes:
    def __init__(self, store: Store, is_serving: Callable[[], bool]) -> None:
        self._store, self._is_serving = store, is_serving
        self._asking = threading.Lock()
        self._answered, self._asked_at = False, -math.inf

    def health(self) -> Response:
        """Not the store's, for no restart of ours would mend that."""
        return _YES

    def readiness(self) -> Response:
        return _YES if self._is_serving() and self._store_answers() else _NO

    def _store_answers(self) -> bool:
        if not self._asking.acquire(timeout=_PATIENCE_SECONDS):
            return False
        try:
            if time.monotonic() - self._asked_at > _FRESH_SECONDS:
                try:
                    self._store.get(key_of("clocks", ""))
                    self._answered = True
                except StoreError:
                    self._answered = False
                self._asked_at = time.monotonic()
            return self._answered
        finally:
            self._asking.release()
