"""`CompileCaches`: install before anything compiles, and publish after warm-up."""

import atexit
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from weightwire.client import Client
from weightwire.errors import InvalidInput
from weightwire.integrations.compile_caches.cache import Cache, noting
from weightwire.integrations.compile_caches.counters import NAMES, read_counters
from weightwire.integrations.compile_caches.parts import VERSION, Directory, Listed
from weightwire.integrations.compile_caches.snapshots import Snapshots
from weightwire.storage.fetching.cache import Cache as DiskCache
from weightwire.telemetry import printable

log = logging.getLogger(__name__)

_PUBLISH_SECONDS = 10.0  # Then the replica goes on to serve, and publishing goes on beside it.


class CompileCaches:
    """Does nothing unless the client has `compile_caches`. No peer or folder can make it raise."""

    def __init__(self, client: Client, model: str, key: Mapping[str, str] | None = None) -> None:
        if not isinstance(client, Client):
            raise InvalidInput(f"Expected the Client from connect(), not {type(client).__name__}")
        self._settings, self._key = client._settings, key or {}
        self._directory = Directory(client, model)
        self._caches: list[Cache] = []
        self._notes: list[str] = []
        self._at_install: Counter[str] = Counter()
        self._counted: Counter[str] = Counter()
        self._install_seconds = 0.0
        self._lock = threading.Lock()  # Held for as long as a publication goes on.
        self._pid, self._closed = os.getpid(), False

    def install(self) -> None:
        """Add what peers have compiled to this host's folders. Only the first call does."""
        if self._is_idle or self._caches:
            return
        began = time.perf_counter()
        self._open()
        listed: list[Listed] = []
        with noting(self._notes, "No peer was asked"):
            listed = self._directory.look()
        for cache in self._caches:
            cache.install(listed)
        self._sweep()
        self._at_install = read_counters()
        self._install_seconds = time.perf_counter() - began
        had = [
            f"{cache.received} files of {cache.name}" for cache in self._caches if cache.received
        ]
        self._log(f"{', '.join(had) or 'nothing'} from peers in {self._install_seconds:.2f} s")

    def publish(self) -> None:
        """Offer what the folders have now, and log the hits and misses. It may be repeated."""
        if self._is_idle:
            return
        self._open()
        self._counted = read_counters() - self._at_install
        # A coordinator that is lost in mid-call is waited for, which must not hold up the start.
        thread = threading.Thread(target=self._publish, name="weightwire-caches", daemon=True)
        thread.start()
        thread.join(_PUBLISH_SECONDS)

    def report(self) -> dict[str, Any]:
        """What has happened so far, as JSON can hold it."""
        return {
            "enabled": bool(self._settings.compile_caches),
            **{name: self._counted[name] for name in NAMES},
            "install_seconds": self._install_seconds,
            "caches": {cache.name: cache.report() for cache in self._caches},
            "notes": self._all_notes(),
        }

    def close(self) -> None:
        """Stop serving, and remove the snapshots that no other rank uses. Safe to repeat."""
        if not self._is_idle:
            self._closed = True
            atexit.unregister(self.close)
            if self._lock.acquire(timeout=self._settings.stall_timeout):
                self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def _is_idle(self) -> bool:
        return not self._settings.compile_caches or self._closed or os.getpid() != self._pid

    def _open(self) -> None:
        """The folders are found once, because the engines change the variables as they compile."""
        if not self._caches:
            root = DiskCache(self._settings).root
            self._snapshots = Snapshots(root / f".compile-caches-{VERSION}")
            atexit.register(self.close)
            for name in self._settings.compile_caches:
                with noting(self._notes, f"{name} is not shared"):
                    self._caches.append(
                        Cache(name, self._key, self._directory, self._snapshots, root)
                    )

    def _publish(self) -> None:
        self._lock.acquire()
        try:
            with noting(self._notes, "Nothing was published"):
                if (due := [cache for cache in self._caches if cache.count()]) and not self._closed:
                    self._directory.look()  # Once for all, if the coordinator is down.
                    for cache in due:
                        cache.publish()
            self._log(self._outcome())
        finally:
            self._finish()

    def _finish(self) -> None:
        """Frees the lock. A publication that has outlasted `close` cleans up in its place."""
        try:
            for cache in self._caches if self._closed else ():
                cache.parts.close(self._settings.stall_timeout)
            if self._caches:
                self._sweep()
        finally:
            self._lock.release()

    def _sweep(self) -> None:
        with noting(self._notes, "Old snapshots were not removed"):
            self._snapshots.sweep()

    def _outcome(self) -> str:
        counted = self._counted
        said = [f"Inductor had {counted['hits']} hits and {counted['misses']} misses"]
        if counted["bypasses"]:
            said.append(f"it cannot cache {counted['bypasses']} graphs")
        if counted["vllm_hits"] or counted["vllm_misses"]:
            said.append(f"vLLM had {counted['vllm_hits']} hits and {counted['vllm_misses']} misses")
        said += [
            f"{cache.name}: {cache.received} files from peers, {cache.compiled} compiled on this "
            f"host, {cache.published} published"
            for cache in self._caches
            if cache.received or cache.compiled or cache.published
        ]
        return "; ".join(said)

    def _all_notes(self) -> list[str]:
        return [*self._notes, *(note for cache in self._caches for note in cache.notes)]

    def _log(self, text: str) -> None:
        level = logging.WARNING if (notes := self._all_notes()) else logging.INFO
        log.log(level, "Compile caches: %s", printable("; ".join([text, *notes])))
