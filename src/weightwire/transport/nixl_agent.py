"""One NIXL agent and its registrations, made when first needed.

Reads, and all that only adds to the agent, share it. Whatever takes something away waits for them
and has it alone. NIXL cannot cancel a read: after `releaseXferReq` and `invalidateRemoteMD` the
bytes of a source that wakes up still land. So a read that fails or stalls *dooms* the agent. It is
destroyed, with its connections, before that read returns, and the next read makes another.
"""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from weightwire.layout.columns import Ints, ints
from weightwire.memory import driver
from weightwire.memory.base import Memory
from weightwire.memory.buffers import Buffer
from weightwire.memory.regions import HOST
from weightwire.protocol.peer_pb2 import NixlAgent
from weightwire.transport import nixl_library, sockets
from weightwire.transport.channel import LinkError
from weightwire.transport.gate import Gate
from weightwire.transport.nixl_library import bindings, descriptors, nixl_errors
from weightwire.transport.nixl_peers import Peers
from weightwire.transport.nixl_registry import Registry
from weightwire.transport.nixl_wiring import LIBFABRIC, MAX_PEERS, Wiring

_starting = threading.Lock()  # So that each agent can tell which listening sockets are its own.


class Agent:
    def __init__(
        self, wiring: Wiring, *, serves: bool, workers: int, on_free: Callable[[], None]
    ) -> None:
        self.wiring = wiring
        self._serves, self._workers, self._on_free = serves, workers, on_free
        self._gate = Gate()
        self._lock = threading.Lock()  # For the registry, among those who share the gate.
        self._closed = False
        self._forget()

    @property
    def name(self) -> str:
        """It is new after every restart."""
        return self._description.name

    def expect(self, reader: str) -> None:
        """Before the agent of this name is told how to read."""
        if self.wiring.backend == LIBFABRIC and reader not in self._readers:
            with self._gate.alone():
                if len(self._readers - {reader}) >= MAX_PEERS[LIBFABRIC]:
                    self._forget()
                self._readers.add(reader)

    @contextmanager
    def covering(self, memory: Memory | None, buffer: Buffer | None) -> Iterator[NixlAgent]:
        """Keeps these registered. What it gives is the same object until that changes."""
        held: list[Memory | Buffer] = [] if memory is None else [memory]
        held += [] if buffer is None else [buffer.whole or buffer]
        try:
            while True:
                with self._gate.shared():
                    if not self.is_doomed and (description := self._cover(held, may_drop=False)):
                        yield description
                        return
                with self._gate.alone():
                    if self.is_doomed:
                        self._forget()
                    self._cover(held, may_drop=True)
        finally:
            self._bury()

    def sweep(self, patience: float) -> None:
        """Let go of memory that has been freed, and of peers that have gone."""
        try:
            with self._gate.shared():
                with self._lock:
                    is_due = bool(self._registry.due(patience))
                if self.nixl is not None and not self.is_doomed:
                    self.peers.forget_the_gone(self, patience)
            if is_due:
                with self._gate.alone():
                    if due := self._registry.due(patience):
                        self._registry.drop(due)
        finally:
            self._bury()

    def reset(self) -> None:
        with self._gate.alone():
            self._forget()

    def close(self) -> None:
        with self._gate.alone():
            self._closed = True
            self._forget()

    def _bury(self) -> None:
        if self.is_doomed:
            with self._gate.alone():
                if self.is_doomed:
                    self._forget()

    def _forget(self) -> None:
        # This is the only reference, never copied to a local, so the agent is destroyed right here.
        self.nixl: Any = None
        self.peers = Peers()
        self._readers: set[str] = set()
        self.edges = ints([])
        self.is_doomed = False
        self._registry = Registry(self._register, self._deregister, self._on_free)
        self._description = NixlAgent(
            name=f"weightwire-{uuid.uuid4().hex}", backend=self.wiring.backend
        )

    def _cover(self, held: list[Memory | Buffer], *, may_drop: bool) -> NixlAgent | None:
        with self._lock:
            if self._closed:
                raise LinkError("the client is closed", lasting=True)
            if self.nixl is None:
                with nixl_errors(f"start {self.wiring.backend}", lasting=True):
                    self._start()
            registry = self._registry
            if not all(registry.cover(each, may_drop=may_drop) for each in held):
                return None
            if self._description.generation != registry.generation:
                self._describe()
            return self._description

    def _describe(self) -> None:
        self.edges = ints([span.start for span in self._registry.spans])
        description = NixlAgent()
        description.CopyFrom(self._description)
        description.generation, description.epoch = self._registry.generation, self._registry.epoch
        if self._serves:
            with nixl_errors("describe its memory", lasting=True):
                description.metadata = self.nixl.getLocalMD()
            description.edges = self.edges.tobytes()
        self._description = description

    def _start(self) -> None:
        nixl, backend = bindings(), self.wiring.backend
        if backend == LIBFABRIC and self.wiring.loopback_only:
            raise LinkError(
                "LIBFABRIC cannot be kept to loopback: set `token`, or `insecure`", lasting=True
            )
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread = self._serves, False
        config.pthrDelay, config.syncMode = self.wiring.idle_microseconds, nixl.NIXL_THREAD_SYNC_RW
        started = False
        try:
            with _starting:
                before = sockets.listening_ports()
                self.nixl = nixl.nixlAgent(self._description.name, config)
                self.nixl.createBackend(backend, self.wiring.options(self._workers))
                self._description.tcp_ports.extend(sorted(sockets.listening_ports() - before))
            started = True
        except nixl.nixlNotFoundError:
            needs = " and the libfabric and hwloc that it needs" if backend == LIBFABRIC else ""
            raise LinkError(
                f"NIXL cannot load its {backend} backend: install that{needs}, or change "
                "`nixl_backend`",
                lasting=True,
            ) from None
        finally:
            if not started:
                self.nixl = None

    def _register(self, spans: Ints) -> None:
        # With a context, UCX would also pin host pages for CUDA. Tensors share pages, and CUDA
        # refuses to copy one that is partly pinned, so the caller's own copies would fail.
        with (
            nixl_errors("register memory (see `weightwire doctor`)", lasting=True),
            driver.outside_contexts() if spans[0, 2] == HOST else nullcontext(),
        ):
            self.nixl.registerMem(_as_list(spans))  # All of them, or none.

    def _deregister(self, spans: Ints) -> None:
        was_doomed, self.is_doomed = self.is_doomed, True  # Until it is known what is left.
        with nixl_errors("deregister memory", lasting=False):
            self.nixl.deregisterMem(_as_list(spans))
        self.is_doomed = was_doomed


def _as_list(spans: Ints) -> Any:
    runs = np.column_stack((spans[:, 0], spans[:, 1] - spans[:, 0]))
    segment = nixl_library.segment_of(int(spans[0, 2]))
    return bindings().nixlRegDList(segment, descriptors(runs, spans[:, 2]))
