"""A rank's way to versions: a client that keeps each one pinned from its description to its use."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from weightwire import storage
from weightwire.client import Client
from weightwire.errors import Conflict, InvalidInput, LayoutMismatch, WeightwireError
from weightwire.fabric.machine import network_id
from weightwire.integrations.engine.probes import Catalog
from weightwire.memory.accelerator import is_gpu
from weightwire.protocol.coordinator_pb2 import Name, Record
from weightwire.protocol.names import checked_name, show
from weightwire.settings import Settings
from weightwire.storage.reading.origin import Origin
from weightwire.telemetry import Stopwatch
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.reading.sources import Sources
from weightwire.transfer.results import operation, version_info
from weightwire.transfer.verbs.pull import pull
from weightwire.transfer.verbs.pull_job import Options
from weightwire.transfer.verbs.stream import stream

log = logging.getLogger(__name__)

_GLANCE_SECONDS = 1.0
_T = TypeVar("_T")


@dataclass(eq=False)
class Version:
    name: Name
    origin: Origin | None = None
    content: str = ""
    """Empty until it has been described."""
    catalog: Catalog = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return show(self.name)

    def require_same(self, record: Record) -> None:
        """A model is filled by several reads, and each looks the name up for itself."""
        if record.content != self.content:
            raise Conflict(f"Meanwhile {self} was published again with other bytes: try again")

    @property
    def frozen(self) -> list[str]:
        """Patterns for the tensors that it leaves as they are in the checkpoint."""
        patterns = self.metadata.get("frozen", [])
        if not (isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
            raise InvalidInput(
                f'The metadata of {self} has {repr(patterns)[:80]} as "frozen": publish it with a '
                'list of patterns, such as ["visual.*"]'
            )
        return patterns


class Recipe(NamedTuple):
    """A whole model's tensors, and the version that each comes from."""

    version: Version
    catalog: Catalog
    parts: list[tuple[Version, frozenset[str]]]

    @classmethod
    def of(cls, version: Version, base: Version | None) -> "Recipe":
        parts = [(version, frozenset(version.catalog))]
        if not (patterns := version.frozen):
            return cls(version, version.catalog, parts)
        if base is None:
            raise LayoutMismatch(
                f"This engine has no checkpoint to take the frozen tensors of {version} from: "
                "start it with one in safetensors, or publish every tensor"
            )
        kept = {
            name: tensor
            for name, tensor in base.catalog.items()
            if name not in version.catalog and any(fnmatchcase(name, each) for each in patterns)
        }
        parts += [(base, frozenset(kept))] if kept else []
        return cls(version, {**version.catalog, **kept}, parts)

    @property
    def content(self) -> str:
        return " ".join(version.content for version, _ in self.parts)


class Supply(Client):
    def __init__(self) -> None:
        super().__init__(Settings.gather({}))

    @property
    def node(self) -> Node:
        return self._node

    @property
    def settings(self) -> Settings:
        return self._settings

    def pin(self, uri: str, revision: str) -> Version:
        reach = self.node.reach(self.settings.timeout)
        origin = storage.pin(uri, revision or None, reach, Origin)
        return Version(checked_name(origin.model, origin.version), origin)

    def described(self, version: Version, timeout: float | None = None) -> Version:
        if not version.content:
            seconds, clock = self._seconds(timeout), Stopwatch("discovery")
            with Sources(self.node, version.name, version.origin, seconds, clock) as sources:
                info = version_info(sources.roster.version, sources.description())
            version.catalog, version.metadata = info.tensors, info.metadata
            version.content = sources.record.content
        return version

    def if_describable(self, version: Version | None) -> Version | None:
        try:
            return version and self.described(version, self.settings.stall_timeout)
        except WeightwireError as error:
            log.debug("Could not describe %s: %s", version, error)
            return None

    def is_superseded(self, version: Version) -> bool:
        """Whether its name now stands for other bytes. The engine waits, so silence means no."""
        if version.origin is not None:
            return False
        find = partial(self.node.directory.find, version.name, network_id(), "", 0, None)
        try:
            listed = in_background(torch.device("cpu"), find).result(_GLANCE_SECONDS).version
        except (WeightwireError, TimeoutError):
            return False
        return bool(listed.record.content not in ("", version.content))

    def fill(
        self,
        version: Version,
        into: Mapping[str, Any],
        *,
        staged_beside: Callable[[], AbstractContextManager[bool]] | None = None,
        timeout: float | None = None,
    ) -> Holding:
        """A staged one is told when it may read the model, for the base of a delta."""
        options = Options(cast=True, staged=False, serve=True, timeout=self._seconds(timeout))
        if staged_beside is not None:
            options = options._replace(staged=True, may_read_into=staged_beside)
        with operation("pull", "discovery", version.name) as clock:
            holding = pull(self.node, version.name, version.origin, into, options, clock)
        try:
            version.require_same(holding._record)
        except Conflict:
            holding.release()
            raise
        return holding

    def whole_tensors(
        self, version: Version, names: Collection[str]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        seconds, accept = self.settings.timeout, version.require_same
        return stream(self.node, version.name, version.origin, names, "cpu", seconds, accept)


def in_background(device: torch.device, work: Callable[[], _T]) -> "Future[_T]":
    """On a thread that does not keep the engine from exiting."""
    future = Future[_T]()

    def run() -> None:
        try:
            if is_gpu(device):
                torch.get_device_module(device).set_device(device)
            future.set_result(work())
        except Exception as error:  # noqa: BLE001  The future raises it.
            future.set_exception(error)

    threading.Thread(target=run, name="weightwire-engine", daemon=True).start()
    return future
