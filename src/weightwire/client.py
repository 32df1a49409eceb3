"""The verbs."""

import atexit
import os
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any, NoReturn, Self

from weightwire import storage
from weightwire.coordinator.server import Coordinator
from weightwire.errors import InvalidInput
from weightwire.protocol.coordinator_pb2 import Name, Record
from weightwire.protocol.names import check_text, checked_name, encode_metadata
from weightwire.settings import Settings, timeout_argument
from weightwire.storage.names import Choice
from weightwire.storage.reading.origin import Origin
from weightwire.telemetry.logs import obey_log_format
from weightwire.transfer import metrics_port
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.results import VersionInfo, operation
from weightwire.transfer.verbs.describe import describe
from weightwire.transfer.verbs.fetch import fetch, pin_files
from weightwire.transfer.verbs.publish import PlaceInJob, publish
from weightwire.transfer.verbs.pull import pull
from weightwire.transfer.verbs.pull_job import Options
from weightwire.transfer.verbs.stream import stream
from weightwire.transfer.verbs.versions import list_versions, retire
from weightwire.transfer.verbs.waits import wait_for_version

if TYPE_CHECKING:
    import torch


def connect(server: str | None = None, **settings: Any) -> "Client":
    """A client of the coordinator at `server`, which is first dialled by the first verb."""
    gathered = _gather({"server": server, **settings})
    return Client(gathered, needs_metrics=settings.get("metrics_port") is not None)


def serve(listen: str = "127.0.0.1:0", **settings: Any) -> Coordinator:
    """Run a coordinator in this process."""
    return Coordinator(listen, _gather(settings))


def _gather(arguments: Mapping[str, object]) -> Settings:
    if (log_format := arguments.get("log_format")) is not None:  # First, as gathering may warn.
        obey_log_format(log_format)
    return Settings.gather(arguments)


class Client:
    """Safe to share between threads. It stays open until `close`, or until the process exits."""

    def __init__(self, settings: Settings, *, needs_metrics: bool = False) -> None:
        self._settings = settings
        self._own_node = Node(settings)
        self._metrics = metrics_port.Member(self._own_node)
        self._pid = os.getpid()
        atexit.register(self._withdraw_at_exit)
        # A child that `multiprocessing` forked runs these, and no `atexit` handlers.
        self._finalizer = Finalize(None, self._withdraw_at_exit, exitpriority=0)
        try:
            self._metrics.try_port(insist=needs_metrics)
        except InvalidInput:
            self.close()
            raise

    def publish(
        self,
        model: str,
        version: str,
        tensors: object,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        run: str | None = None,
        copy: bool = False,
        dtype: object = None,
        delta: bool = False,
        metadata: Mapping[str, Any] | None = None,
        variant: str = "",
    ) -> Holding:
        """Serve tensors or a folder where they lie, or a snapshot, until the holding's release."""
        node, name = self._node, checked_name(model, version, variant)
        record = Record(name=name, metadata_json=encode_metadata(metadata))
        place = PlaceInJob.checked(rank, world_size, run)
        with operation("publish", "planning", name) as clock:
            return publish(node, record, tensors, place, clock, copy=copy, dtype=dtype, delta=delta)

    def pull(
        self,
        model: str,
        version: str,
        into: object = None,
        *,
        cast: bool = False,
        staged: bool = False,
        serve: bool = True,
        variant: str = "",
        timeout: float | None = None,
    ) -> Holding:
        """Fill `into` in place, or new host tensors, from the version's sources. Waits for it."""
        node, name = self._node, checked_name(model, version, variant)
        options = Options(cast, staged, serve, self._seconds(timeout))
        with operation("pull", "discovery", name) as clock:
            return pull(node, name, None, into, options, clock)

    def stream(
        self,
        model: str,
        version: str,
        names: Iterable[str] | None = None,
        *,
        device: "str | torch.device" = "cpu",
        timeout: float | None = None,
    ) -> Iterator[tuple[str, "torch.Tensor"]]:
        """New whole tensors of one version, in layer order, read a little ahead of the caller."""
        name = checked_name(model, version)
        return stream(self._node, name, None, names, device, self._seconds(timeout))

    def load(
        self,
        uri: str | os.PathLike[str],
        into: object = None,
        *,
        revision: str | None = None,
        cast: bool = False,
        serve: bool = True,
        timeout: float | None = None,
    ) -> Holding:
        """Pull a checkpoint: from peers if any hold it, else from where it is stored."""
        node, options = self._node, Options(cast, False, serve, self._seconds(timeout))
        with operation("load", "discovery", Name()) as clock:
            origin = storage.pin(uri, revision, node.reach(options.timeout), Origin)
            name = checked_name(origin.model, origin.version)
            clock.facts |= {"model": name.model, "version": name.version}
            return pull(node, name, origin, into, options, clock)

    def fetch(
        self,
        uri: str | os.PathLike[str],
        to: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        serve: bool = True,
        timeout: float | None = None,
    ) -> Holding:
        """Pull a model's files into a folder, or else into a cache. `Holding.path` says where."""
        node, options = self._node, Options(False, False, serve, self._seconds(timeout))
        choice = Choice.checked(include, exclude)
        folder = None if to is None else storage.local_path(to, "a local folder").absolute()
        with operation("fetch", "discovery", Name()) as clock:
            origin = pin_files(node, uri, revision, options.timeout)
            return fetch(node, origin, folder, choice, options, clock)

    def resolve(self, uri: str | os.PathLike[str], *, revision: str | None = None) -> VersionInfo:
        """Pin a checkpoint. Any client can then `pull` its model and version, from storage too."""
        node, seconds = self._node, self._settings.timeout
        origin = storage.pin(uri, revision, node.reach(seconds), Origin)
        return describe(node, checked_name(origin.model, origin.version), origin, seconds)

    def describe(
        self, model: str, version: str, *, variant: str = "", timeout: float | None = None
    ) -> VersionInfo:
        """A version and its tensors. Waits for it."""
        name = checked_name(model, version, variant)
        return describe(self._node, name, None, self._seconds(timeout))

    def versions(self, model: str) -> list[VersionInfo]:
        """A model's versions, oldest first, and then those that still lack ranks."""
        return list_versions(self._node, check_text("model", model))

    def wait(self, model: str, after: str | None = None, *, timeout: float | None = None) -> str:
        """The newest complete version that is later than `after`."""
        node, seconds = self._node, self._seconds(timeout)
        check_text("model", model)
        since = "" if after is None else check_text("version", after)
        return wait_for_version(node, model, since, seconds)

    def retire(self, model: str, version: str) -> None:
        """Free a version's name, in all its variants. Its holders never match the name again."""
        retire(self._node, checked_name(model, version))

    def close(self) -> None:
        """Release every holding, waiting up to the `timeout` setting for their readers."""
        if os.getpid() == self._pid:
            atexit.unregister(self._withdraw_at_exit)
            self._finalizer.cancel()
            try:
                self._own_node.close(self._settings.timeout)
            finally:
                self._metrics.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidInput("A client cannot be pickled or copied: call connect() in each process")

    @property
    def _node(self) -> Node:
        if os.getpid() != self._pid:
            raise InvalidInput("This client came through a fork: call connect() in this process")
        self._own_node.require_open()
        self._metrics.try_port()
        return self._own_node

    def _seconds(self, timeout: float | None) -> float:
        return timeout_argument(timeout, self._settings)

    def _withdraw_at_exit(self) -> None:
        """Not a full `close`, which would wake waiting daemon threads with an error."""
        if os.getpid() == self._pid:
            self._own_node.stop_serving(self._settings.stall_timeout)
