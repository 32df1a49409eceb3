"""Reading from a NIXL agent that is not ours, and offers only its metadata and some addresses."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import xxhash
from cachetools import LRUCache

from weightwire.layout.columns import Ints
from weightwire.memory.base import Memory
from weightwire.memory.buffers import Buffer
from weightwire.memory.regions import HOST
from weightwire.protocol.peer_pb2 import NixlAgent
from weightwire.transport import nixl_read
from weightwire.transport.base import AskAgain
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl import NixlTransport
from weightwire.transport.nixl_agent import Agent
from weightwire.transport.nixl_library import bindings, descriptors, nixl_errors, segment_of
from weightwire.transport.nixl_peers import Peer
from weightwire.transport.nixl_runs import Side, reads_for

_lock = threading.Lock()
_generations: LRUCache[str, tuple[bytes, int]] = LRUCache(1 << 16)
_counter = itertools.count()


class ForeignAgent:
    """Each of its `runs` lies within one of its registrations, on a GPU or else on its host."""

    def __init__(
        self,
        transport: NixlTransport,
        name: str,
        metadata: bytes,
        runs: Ints,
        devices: Ints,
        patience: float,
    ) -> None:
        self.aborted, self.patience = False, patience
        self._transport, self._closed = transport, False
        generation = _generation_of(name, metadata)
        self._told = NixlAgent(
            name=name, metadata=metadata, generation=generation, epoch=generation
        )
        filled = runs[:, 1] > 0
        self._runs, self._devices = runs[filled], devices[filled]
        self._edges = np.unique(self._runs[:, 0])
        self._is_on_host: bool | None = None

    def reach(self, memory: Memory) -> None:
        """Load its metadata and find its memory, so that a refusal comes before any write."""
        while self._is_on_host is None:
            with suppress(AskAgain), self._meeting(memory, None) as (agent, _):
                self._find_memory(agent)

    def read(
        self,
        memory: Memory | None,
        buffer: Buffer | None,
        ours: tuple[Ints, Ints],
        theirs: tuple[Ints, Ints],
        lengths: Ints,
    ) -> None:
        """Each side has addresses and devices. When it ends, nothing is in flight any more."""
        while not self.aborted:
            with suppress(AskAgain), self._meeting(memory, buffer) as (agent, peer):
                addresses, devices = theirs
                if self._find_memory(agent):
                    devices = np.full_like(devices, HOST)
                sides = Side(*ours, agent.edges), Side(addresses, devices, self._edges)
                return nixl_read.carry_out(agent, peer, self, reads_for(lengths, *sides, [0]))
        raise LinkError("it was given up")

    def has_ended(self) -> bool:
        return self._closed

    def close(self) -> None:
        self.aborted = self._closed = True

    @contextmanager
    def _meeting(
        self, memory: Memory | None, buffer: Buffer | None
    ) -> Iterator[tuple[Agent, Peer]]:
        agent = self._transport.foreign_reader(memory)
        self._told.backend = agent.wiring.backend  # Loading its metadata fails if that is not so.
        with (
            self._transport.in_flight,
            agent.covering(memory, buffer),
            agent.peers.meeting(agent, self._told, self) as peer,
            nixl_errors("read", lasting=False),
        ):
            yield agent, peer

    def _find_memory(self, agent: Agent) -> bool:
        """Returns whether it is the host's. Only the metadata says, for hosts have device 0 too."""
        for device in (0, HOST):
            if self._is_on_host is None:
                nixl, runs = bindings(), descriptors(self._runs, self._devices)
                wanted = nixl.nixlXferDList(segment_of(device), runs)
                if agent.nixl.checkRemoteMD(self._told.name, wanted) == nixl.NIXL_SUCCESS:
                    self._is_on_host = device == HOST
        if self._is_on_host is None:
            raise LinkError("it lists memory that its NIXL agent has not registered", lasting=True)
        return self._is_on_host


def _generation_of(name: str, metadata: bytes) -> int:
    """A later one whenever the metadata under a name changes, so that it is loaded afresh."""
    digest = xxhash.xxh3_128_digest(metadata)
    with _lock:
        if name not in _generations or _generations[name][0] != digest:
            _generations[name] = digest, next(_counter)
        return _generations[name][1]
