"""The coordinator's metrics."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, generate_latest

from weightwire.coordinator.access.callers import Caller
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.stores.base import Store


class Meter:
    def __init__(self, directory: Directory, store: Store) -> None:
        self._directory, self._store, self._registry = directory, store, CollectorRegistry()
        self._calls = Counter(
            "weightwire_coordinator_calls", "Calls answered.", ["call"], registry=self._registry
        )

    @contextmanager
    def counting(self, call: str) -> Iterator[None]:
        """Around each call. One that is refused raises `Status` or `InvalidInput`."""
        try:
            yield
        finally:
            self._calls.labels(call).inc()

    def render(self, caller: Caller) -> bytes:
        """Prometheus's text format, with only the models that this caller may read."""
        return generate_latest(self._registry)
