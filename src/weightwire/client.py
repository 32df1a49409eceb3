"""The verbs."""

import atexit
import os
import time
from collections.abc import Mapping
from multiprocessing.util import Finalize
from typing import Any, Self

from weightwire import storage
from weightwire.coordinator.server import Coordinator
from weightwire.errors import InvalidInput, Unavailable
from weightwire.protocol.names import check_text, checked_name, encode_metadata
from weightwire.settings import Settings, timeout_argument
from weightwire.telemetry import Stopwatch
from weightwire.transfer.describe import describe
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.publish import publish
from weightwire.transfer.pull import pull
from weightwire.transfer.results import VersionInfo, version_info


def connect(server: str | None = None, **settings: Any) -> "Client":
    """A client of the coordinator at `server`, which is first dialled by the first verb."""
    return Client(Settings.gather({"server": server, **settings}))


def serve(listen: str = "127.0.0.1:0", **settings: Any) -> Coordinator:
    """Run a coordinator in this process."""
    return Coordinator(listen, Settings.gather(settings))


class Client:
    """Safe to share between threads. It stays open until `close`, or until the process exits."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._own_node = Node(settings)
        self._pid = os.getpid()
        atexit.register(self._withdraw_at_exit)
        # A child that `multiprocessing` forked runs these, and no `atexit` handlers.
        self._finalizer = Finalize(None, self._withdraw_at_exit, exitpriority=0)

    def publish(
        self,
        model: str,
        version: str,
        tensors: object,
        *,
        metadata: Mapping[str, Any] | None = None,
        variant: str = "",
    ) -> Holding:
        """Serve a module's or a mapping's tensors, with no copy, until the holding is released."""
        name = checked_name(model, version, variant)
        return publish(self._node, name, tensors, encode_metadata(metadata))

    def pull(
        self,
        model: str,
        version: str,
        into: object = None,
        *,
        serve: bool = True,
        variant: str = "",
        timeout: float | None = None,
    ) -> Holding:
        """Fill `into` in place, or new host tensors, from the version's sources. Waits for it."""
        name, seconds = checked_name(model, version, variant), self._seconds(timeout)
        clock = Stopwatch("discovery")
        return pull(self._node, name, None, into, serve=serve, timeout=seconds, clock=clock)

    def load(
        self,
        uri: str | os.PathLike[str],
        into: object = None,
        *,
        revision: str | None = None,
        serve: bool = True,
        timeout: float | None = None,
    ) -> Holding:
        """Pull a checkpoint: from peers if any hold it, else from its folder, file or the Hub."""
        node, seconds, clock = self._node, self._seconds(timeout), Stopwatch("discovery")
        origin = storage.pin(uri, revision, seconds)
        name = checked_name(origin.model, origin.version)
        return pull(node, name, origin, into, serve=serve, timeout=seconds, clock=clock)

    def resolve(self, uri: str | os.PathLike[str], *, revision: str | None = None) -> VersionInfo:
        """Pin a checkpoint. Any client can then `pull` its model and version, from storage too."""
        node, seconds = self._node, self._settings.timeout
        origin = storage.pin(uri, revision, seconds)
        return describe(node, checked_name(origin.model, origin.version), origin, seconds)

    def describe(
        self, model: str, version: str, *, variant: str = "", timeout: float | None = None
    ) -> VersionInfo:
        """A version and its tensors. Waits for it."""
        name = checked_name(model, version, variant)
        return describe(self._node, name, None, self._seconds(timeout))

    def versions(self, model: str) -> list[VersionInfo]:
        """A model's versions, oldest first."""
        listed = self._node.directory.list(check_text("model", model), self._settings.timeout)
        return [version_info(version) for version in listed if not version.record.name.variant]

    def wait(self, model: str, after: str | None = None, *, timeout: float | None = None) -> str:
        """The newest complete version that is later than `after`."""
        node, seconds = self._node, self._seconds(timeout)
        check_text("model", model)
        since = "" if after is None else check_text("version", after)
        stamp, deadline = node.known_stamp(model, since), time.monotonic() + seconds
        while True:
            reply = node.directory.next(model, since, stamp, deadline - time.monotonic())
            if reply.HasField("record"):
                node.remember_stamp(reply.record)
                return reply.record.name.version
            if time.monotonic() >= deadline:
                later = f" later than {after!r}" if after else ""
                raise Unavailable(
                    f"Nobody published a version of {model!r}{later} within {seconds:g} s: "
                    "check its publisher, or raise `timeout`"
                )
            stamp = reply.after_stamp

    def retire(self, model: str, version: str) -> None:
        """Free a version's name, in all its variants. Its holders never match the name again."""
        name = checked_name(model, version)
        self._node.directory.retire(name.model, name.version, self._settings.timeout)

    def close(self) -> None:
        """Release every holding, waiting up to the `timeout` setting for their readers."""
        if os.getpid() == self._pid:
            atexit.unregister(self._withdraw_at_exit)
            self._finalizer.cancel()
            self._own_node.close(self._settings.timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def _node(self) -> Node:
        if os.getpid() != self._pid:
            raise InvalidInput("This client came through a fork: call connect() in this process")
        self._own_node.require_open()
        return self._own_node

    def _seconds(self, timeout: float | None) -> float:
        return timeout_argument(timeout, self._settings)

    def _withdraw_at_exit(self) -> None:
        """Not a full `close`, which would wake waiting daemon threads with an error."""
        if os.getpid() == self._pid:
            self._own_node.stop_serving(self._settings.stall_timeout)
