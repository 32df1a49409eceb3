"""What both kinds of offering do: expose the memory, keep a heartbeat, and end with the holding.

Stock readers check nothing, and some take no lease. So the memory has a NIXL agent of its own,
whose end makes a late read fail where it would have delivered changed bytes.
"""

import logging
import os
import random
import threading
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import NamedTuple, Self

import grpc
import numpy as np

from weightwire import addresses
from weightwire.addresses import Address
from weightwire.errors import InvalidInput, Unavailable, WeightwireError, first_few
from weightwire.layout.columns import Ints
from weightwire.modelexpress.protocol.tables import Agent
from weightwire.protocol.names import show
from weightwire.protocol.routes import Status
from weightwire.settings import timeout_argument
from weightwire.transfer.node import Node
from weightwire.transfer.serving.offer import Offer
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl_exchange import MetadataListener

log = logging.getLogger(__name__)


class Ports(NamedTuple):
    """0 is any that is free."""

    grpc: int = 0
    metadata: int = 0


class Offering(ABC):
    """An annex of an offer. Users get only the handle in `integrations.modelexpress`."""

    address = ""

    def __init__(self, node: Node, offer: Offer) -> None:
        self.worker_id = offer.id
        self._node, self._offer, self._pid = node, offer, os.getpid()
        self._held = ExitStack()
        self._is_drained = False  # It is known that nobody reads, so the agent may serve again.
        self._withdrawn, self._ended = threading.Event(), threading.Event()
        self._talking, self._ending = threading.Lock(), threading.Lock()
        server, self._presence = node.listen()
        self._ip, host = server.ip, addresses.parse_address(server.address).host
        # Stock readers dial NIXL's port only by number.
        self._host = addresses.resolve(host)[0] if addresses.is_wildcard(server.ip) else server.ip

    def release(self, timeout: float | None) -> None:
        seconds = timeout_argument(timeout, self._node.settings)
        if os.getpid() == self._pid:
            try:
                self.withdraw()
                self.wait_for_readers(seconds)
            finally:
                self.cut_off()

    def start(self, ports: Ports) -> Self:
        with ExitStack() as on_failure:
            on_failure.callback(self.cut_off)
            self._open(ports)
            if not self._offer.annex(self):
                raise InvalidInput(f"{show(self._offer.record.name)} is no longer served here")
            with self._talking:
                if not self._withdrawn.is_set():
                    self._announce(self._node.settings.timeout)
            on_failure.pop_all()
        threading.Thread(target=self._keep_beating, name="weightwire-offering", daemon=True).start()
        return self

    @property
    @abstractmethod
    def readers(self) -> int: ...

    def withdraw(self) -> None:
        with self._talking:  # Or a heartbeat on its way could undo this.
            try:
                if not self._withdrawn.is_set():
                    self._withdrawn.set()
                    self._say_farewell()
            except WeightwireError as error:
                log.debug("Could not withdraw: %s", error)  # Readers are turned away at the door.

    @abstractmethod
    def wait_for_readers(self, timeout: float) -> None: ...

    def cut_off(self) -> None:
        self.withdraw()
        with self._ending:
            self._ended.set()
            self._held.close()

    @abstractmethod
    def _open(self, ports: Ports) -> None:
        """Everything that a reader needs, before it is announced."""

    @abstractmethod
    def _announce(self, patience: float | None) -> None: ...

    @abstractmethod
    def _beat(self) -> None: ...

    @abstractmethod
    def _say_farewell(self) -> None: ...

    def _expose(self, metadata_port: int | None, runs: Ints) -> Agent:
        """Stock readers take each of the `runs` with one descriptor. `None` opens no port."""
        memory, nixl = self._offer.memory, self._node.nixl
        try:
            agent, told = nixl.lend(memory)
        except LinkError as error:
            raise Unavailable(f"Stock readers need NIXL, and {error}") from None
        self._held.callback(
            lambda: nixl.take_back(agent, (memory, told) if self._is_drained else None)
        )
        ends = agent.edges.searchsorted(runs[:, 0] + runs[:, 1])
        if len(split := np.flatnonzero(ends > agent.edges.searchsorted(runs[:, 0], "right"))):
            names = first_few([repr(memory.manifest.names[row]) for row in split])
            raise InvalidInput(f"{names} span several allocations: publish with `copy=True`")
        if metadata_port is None:
            return Agent(told.name, "", told.metadata)
        try:
            sock = addresses.listen_on(self._ip, metadata_port)
        except OSError as error:
            raise InvalidInput(
                f"Cannot listen on {Address(self._ip, metadata_port)} "
                f"({addresses.explain(error)}): pass another `metadata_port`"
            ) from None
        endpoint, settings = self._endpoint(sock.getsockname()[1]), self._node.settings
        listener = MetadataListener(sock, told.metadata, settings.stall_timeout, settings.timeout)
        self._held.callback(listener.close)
        return Agent(told.name, endpoint, told.metadata)

    def _endpoint(self, port: int) -> str:
        return f"{self._host}:{port}"  # Stock peers split it at the last colon, and keep brackets.

    def _require_admitting(self) -> None:
        if self._withdrawn.is_set() or not self._offer.admitting or self._is_spoiled():
            raise Status(grpc.StatusCode.UNAVAILABLE, "This worker takes no more readers")

    def _is_spoiled(self) -> bool:
        rows = np.flatnonzero((memory := self._offer.memory).manifest.own_bytes)
        return bool(self._offer.spoiled) or (len(rows) > 0 and not memory.still_allocated(rows))

    def _keep_beating(self) -> None:
        settings, failing = self._node.settings, False
        pause = min(settings.stale_after / 3, settings.lease / 4)
        while not self._ended.wait(random.uniform(0.8, 1) * pause):
            if self._is_spoiled():
                return self.cut_off()
            try:
                with self._talking:
                    self._beat()
                failing = False
            except WeightwireError as error:
                if not failing and not self._ended.is_set():
                    log.warning("%s. Still serving stock readers, and trying again.", error)
                failing = True
