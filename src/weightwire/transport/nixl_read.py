"""Filling one window from a peer. When it returns or raises, nothing is in flight any more."""

import os
import time
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightwire.layout.columns import Ints
from weightwire.memory import syscalls
from weightwire.memory.landing import Landing
from weightwire.protocol.peer_pb2 import NixlAgent
from weightwire.transport import nixl_library, sockets
from weightwire.transport.base import AskAgain
from weightwire.transport.channel import Channel, LinkError
from weightwire.transport.nixl_agent import Agent
from weightwire.transport.nixl_library import bindings, descriptors, nixl_errors
from weightwire.transport.nixl_peers import Contact, Peer
from weightwire.transport.nixl_runs import Reads, Side, reads_for

_GRACE_SECONDS = 0.5  # Even when aborted a healthy read may finish, which spares the agent.
# Without RDMA it is polling that moves the bytes. With it, polling only takes the GIL from others.
_SPIN_SECONDS, _RDMA_SPIN_SECONDS = 0.5, 0.0001
_NAP_SECONDS = 0.0001
_TELLING_BYTES = 64 << 10  # More than UCX's own messages could add up to.


def read(
    agent: Agent, told: NixlAgent, runs: Ints, devices: Ints, landing: Landing, channel: Channel
) -> bool:
    """Returns whether the backend was found to use TCP for this peer."""
    window = landing.window
    with (
        agent.covering(window.memory, window.buffer),
        agent.peers.meeting(agent, told, channel) as peer,
        nixl_errors("read", lasting=False),
    ):
        ours = Side(window.runs[:, 0], window.devices, agent.edges)
        firsts = [part.start for part in landing.parts]
        reads = reads_for(runs[:, 1], ours, Side(runs[:, 0], devices, peer.edges), firsts)
        groups = list(_groups(reads))
        kinds = frozenset(segments for segments, *_ in groups)

        nbytes, before = syscalls.total(runs), None
        if peer.tcp_ports and kinds not in peer.is_over_tcp and nbytes >= _TELLING_BYTES:
            before = sockets.received_from(peer.tcp_ports)
        for number, _ in enumerate(landing):
            for segments, targets, sources, bounds in groups:
                if len(some := targets[(part := slice(*bounds[number : number + 2]))]):
                    lists = map(bindings().nixlXferDList, segments, (some, sources[part]))
                    _transfer(agent, peer, channel, *lists)
        if before is not None:
            peer.is_over_tcp[kinds] = 2 * (sockets.received_from(peer.tcp_ports) - before) > nbytes
        return peer.is_over_tcp.get(kinds, False)


def carry_out(agent: Agent, peer: Peer, contact: Contact, reads: Reads) -> None:
    """For a caller that has covered its memory and met the peer."""
    for segments, targets, sources, _ in _groups(reads):
        _transfer(
            agent, peer, contact, *map(bindings().nixlXferDList, segments, (targets, sources))
        )


def _groups(reads: Reads) -> Iterator[tuple[tuple[Any, Any], Any, Any, list[int]]]:
    """One request joins the memory of one device here with that of one device there."""
    here, there = reads.ours[:, 2], reads.theirs[:, 2]
    targets, sources = descriptors(reads.ours[:, :2], here), descriptors(reads.theirs[:, :2], there)
    pairs = set(zip(here.tolist(), there.tolist(), strict=True))
    for ours, theirs in pairs:
        segments = nixl_library.segment_of(ours), nixl_library.segment_of(theirs)
        if len(pairs) == 1:
            yield segments, targets, sources, reads.bounds
            return
        rows = np.flatnonzero((here == ours) & (there == theirs))
        places = rows.tolist()
        yield segments, targets[rows], sources[rows], [bisect_left(places, b) for b in reads.bounds]


def _transfer(agent: Agent, peer: Peer, channel: Contact, targets: Any, sources: Any) -> None:
    nixl, finished = bindings(), False
    spin = _SPIN_SECONDS if peer.tcp_ports or not agent.wiring.ports else _RDMA_SPIN_SECONDS
    handle = agent.nixl.createXferReq(nixl.NIXL_READ, targets, sources, peer.name)
    try:
        began, status = time.monotonic(), agent.nixl.postXferReq(handle)
        while status == nixl.NIXL_IN_PROG:
            waited = time.monotonic() - began
            if waited > (_GRACE_SECONDS if channel.aborted else channel.patience):
                raise LinkError(f"it was silent for {waited:.2g} s")
            if waited > spin:
                time.sleep(_NAP_SECONDS)
            else:
                os.sched_yield()
            status = agent.nixl.getXferStatus(handle)
        finished = True
    except nixl.nixlRemoteDisconnectError:
        if agent.peers.has_met_again(peer):  # UCX may reset a connection that follows a closed one.
            raise AskAgain from None
        raise
    finally:
        if not finished:
            agent.is_doomed = True
        agent.nixl.releaseXferReq(handle)
