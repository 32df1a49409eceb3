"""The holders whose metadata an agent has loaded, each for as long as a connection to it lasts."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from weightwire.layout.columns import Ints, ints
from weightwire.protocol.peer_pb2 import NixlAgent
from weightwire.transport.base import AskAgain
from weightwire.transport.channel import LinkError
from weightwire.transport.gate import Gate
from weightwire.transport.nixl_library import bindings, nixl_errors
from weightwire.transport.nixl_wiring import MAX_MEETINGS, MAX_PEERS

if TYPE_CHECKING:
    from weightwire.transport.nixl_agent import Agent


class Contact(Protocol):
    """What a read needs of the `Channel` that it belongs to."""

    aborted: bool
    patience: float

    def has_ended(self) -> bool: ...


@dataclass(eq=False)
class Peer:
    name: str
    tcp_ports: frozenset[int]
    generation: int = -1
    epoch: int = -1
    edges: Ints = field(default_factory=lambda: ints([]))
    users: int = 0
    seen_at: float = 0.0
    gate: Gate = field(default_factory=Gate)
    is_over_tcp: dict[object, bool] = field(default_factory=dict)  # By the kinds of memory.


class Peers:
    """Its callers share the agent's gate."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._peers: dict[str, Peer] = {}
        self._meetings: Counter[str] = Counter()
        self._behind: WeakKeyDictionary[Contact, Peer] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self._peers)

    @contextmanager
    def meeting(self, agent: "Agent", told: NixlAgent, channel: Contact) -> Iterator[Peer]:
        """Keeps at least this generation of its metadata loaded."""
        if told.backend != agent.wiring.backend:
            raise LinkError(
                f"its NIXL backend is {told.backend[:20]!r}, and ours {agent.wiring.backend!r}: "
                "give both the same `nixl_backend`",
                lasting=True,
            )
        with self._lock:
            if (peer := self._peers.get(told.name)) is None:
                peer = self._peers[told.name] = Peer(told.name, frozenset(told.tcp_ports))
            self._behind[channel] = peer
            peer.users += 1
        try:
            if peer.generation < told.generation:
                with peer.gate.alone():
                    if peer.generation < told.generation:
                        if told.epoch != peer.epoch:
                            self._count_meeting(agent, peer)
                        _load(agent, peer, told)
            with peer.gate.shared():
                yield peer
        finally:
            with self._lock:
                peer.users, peer.seen_at = peer.users - 1, time.monotonic()

    def forget_the_gone(self, agent: "Agent", patience: float) -> None:
        """Not at once: a pull that was cut short closes its channels, and may be tried again."""
        with self._lock:
            now = time.monotonic()
            for channel, peer in self._behind.items():
                if not channel.has_ended():
                    peer.seen_at = now
            gone = [p for p in self._peers.values() if now - p.seen_at > patience and not p.users]
            with nixl_errors("forget a peer", lasting=False):
                for peer in gone:
                    _unload(agent, self._peers.pop(peer.name))
                if gone:
                    agent.nixl.getNotifs({})  # Connections close only while the agent works.

    def has_met_again(self, peer: Peer) -> bool:
        return self._meetings[peer.name] > 1

    def _count_meeting(self, agent: "Agent", peer: Peer) -> None:
        backend, meetings = agent.wiring.backend, self._meetings
        with self._lock:
            is_full = peer.name not in meetings and len(meetings) >= MAX_PEERS[backend]
            if is_full and meetings.keys() <= self._peers.keys():
                raise LinkError(
                    f"{backend} reads from at most {MAX_PEERS[backend]} holders", lasting=True
                )
            if is_full or meetings[peer.name] >= MAX_MEETINGS[backend]:
                agent.is_doomed = True
                raise AskAgain
            meetings[peer.name] += 1


def _load(agent: "Agent", peer: Peer, told: NixlAgent) -> None:
    if len(told.edges) % 8:
        raise LinkError("it did not say how to reach its memory", lasting=True)
    with nixl_errors("reach it", lasting=False):
        if told.epoch != peer.epoch:  # Loading only adds, and keeps the connections.
            _unload(agent, peer)
        agent.nixl.loadRemoteMD(told.metadata)
    peer.generation, peer.epoch = told.generation, told.epoch
    peer.edges = np.sort(np.frombuffer(told.edges, dtype=np.int64))


def _unload(agent: "Agent", peer: Peer) -> None:
    was_loaded, peer.generation, peer.epoch = peer.generation >= 0, -1, -1
    with suppress(bindings().nixlNotFoundError):  # NIXL itself drops one that has disconnected.
        if was_loaded:
            agent.nixl.invalidateRemoteMD(peer.name)
