"""One download of each part of a snapshot, however many ask. It outlives all who wait for it.

Between processes, the lock of the entry's folder does the same: the next finds the work done.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from weightwire.coordinator.rpc.threads import DaemonPool
from weightwire.modelexpress.server.models import copies
from weightwire.modelexpress.server.models.origins import Origins
from weightwire.modelexpress.server.models.snapshots import Snapshot, parts_of
from weightwire.storage.names import Choice
from weightwire.telemetry import format_bytes, progress_listener

_NEWS_SECONDS = 1.0

_Key = tuple[str, str, Choice]
_T = TypeVar("_T")


@dataclass
class _Download:
    outcome: Future[None] = field(init=False)
    news: str = "The download has begun"

    def note(self, done: int, total: int) -> None:
        self.news = f"Downloaded {format_bytes(done)} of {format_bytes(total)}"


class Downloads:
    """A wait here ends with its fetch, which gives up after `timeout` without progress."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._lock = threading.Lock()
        self._running: dict[_Key, _Download] = {}

    def complete(self, snapshot: Snapshot, folder: Path, names: Sequence[str]) -> Iterator[str]:
        """Yields news until these files are in the folder, on which the caller has a lease."""
        for part in parts_of(snapshot.model):
            wanted, download = list(filter(part.takes, names)), None
            # Looked at again and again, for another coordinator may bring them.
            while not has_all(snapshot, folder, wanted):
                download = download or self._join(snapshot, part)
                yield download.news
                if wait([download.outcome], _NEWS_SECONDS).done:
                    download.outcome.result()
                    break

    def mend(self, snapshot: Snapshot, name: str) -> None:
        part = next(part for part in parts_of(snapshot.model) if part.takes(name))
        self._join(snapshot, part).outcome.result()

    def wait_for_all(self, seconds: float) -> None:
        with self._lock:
            outcomes = [download.outcome for download in self._running.values()]
        wait(outcomes, seconds)

    def _join(self, snapshot: Snapshot, part: Choice) -> _Download:
        key = snapshot.model, snapshot.version, part

        def run(download: _Download) -> None:
            listening = progress_listener.set(download.note)
            try:
                self._origins.fetch(snapshot, part)
            finally:
                progress_listener.reset(listening)
                with self._lock:  # Before anyone hears of a failure, so that asking again retries.
                    del self._running[key]

        with self._lock:
            if key not in self._running:
                new = _Download()
                new.outcome = in_background(partial(run, new))
                self._running[key] = new
            return self._running[key]


def in_background(work: Callable[[], _T]) -> Future[_T]:
    """On a thread that ends with it, and never delays the program's exit."""
    with DaemonPool() as thread:
        return thread.submit(work)


def has_all(snapshot: Snapshot, folder: Path, names: Sequence[str]) -> bool:
    return all(copies.is_there(folder, name, snapshot.sizes[name]) for name in names)
