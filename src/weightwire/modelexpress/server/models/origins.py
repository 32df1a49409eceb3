"""The coordinator as a client of itself, which pins and fetches as `weightwire seed` does."""

import dataclasses
import threading
from contextlib import closing

from weightwire.addresses import Address, Addresses
from weightwire.errors import Unavailable
from weightwire.modelexpress.server.models.asked import Asked
from weightwire.modelexpress.server.models.snapshots import Snapshot, offered
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.settings import Settings
from weightwire.storage.hub.place import HubPlace
from weightwire.storage.names import Choice, require_safe
from weightwire.storage.reading.origin import FilesOrigin
from weightwire.transfer.node import Node
from weightwire.transfer.results import operation
from weightwire.transfer.verbs.fetch import fetch, pin_files
from weightwire.transfer.verbs.pull_job import Options


class Origins:
    """Every failure is a `WeightwireError`."""

    def __init__(self, settings: Settings) -> None:
        self.closed = False
        self._settings = settings
        self._started, self._lock = threading.Event(), threading.Lock()
        self._node: Node | None = None

    def start(self, address: Address) -> None:
        # Only TCP, for NIXL may abort the process that it runs in when a peer dies.
        self._settings = dataclasses.replace(
            self._settings, server=Addresses([address]), peers=(), transport="tcp"
        )
        self._started.set()

    def close(self) -> None:
        """Also ends the fetches under way. The next start takes them up."""
        with self._lock:
            self.closed = True
        if self._node is not None:
            self._node.close(0)

    def resolve(self, asked: Asked, patience: float) -> tuple[Snapshot, set[str]]:
        """Also returns the files that cannot be had for now, because the Hub does not answer."""
        origin = self._pin(asked, patience)
        with closing(place := origin.place):
            sizes = offered(asked.model, ((f.name, f.size) for f in origin.files.values()))
            require_safe(list(sizes), repr(asked.model))
            place.require_usable([], Choice())
            if isinstance(place, HubPlace):
                place.remember(in_hub_cache=False)
            beyond = {n for n in sizes if place.notes and place.is_remote(origin.files[n])}
        return Snapshot(asked.model, origin.version, place.commit or origin.version, sizes), beyond

    def fetch(self, snapshot: Snapshot, part: Choice) -> None:
        """Into the cache. Files that are there are read, and replaced only if they are damaged."""
        timeout = self._settings.timeout
        with operation("fetch", "discovery", Name()) as clock:
            origin = self._pin(Asked(snapshot.model, snapshot.revision), timeout)
            if origin.version != snapshot.version:
                raise Unavailable(
                    f"{snapshot.model!r} now has other files than were listed: start again with "
                    "EnsureModelDownloaded"
                )
            options = Options(cast=False, staged=False, serve=False, timeout=timeout)
            fetch(self._client(), origin, None, part, options, clock, only_own_cache=True).release()

    def _pin(self, asked: Asked, patience: float) -> FilesOrigin:
        return pin_files(self._client(), asked.uri, asked.revision or None, patience)

    def _client(self) -> Node:
        is_started = self._started.wait(self._settings.timeout)
        with self._lock:
            if self.closed or not is_started:
                raise Unavailable("The coordinator is stopping: ask again once it is back")
            self._node = self._node or Node(self._settings)
            return self._node
