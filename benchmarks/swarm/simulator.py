"""A swarm on modelled links. Its figures are always labelled as simulated.

Every decision is made by the library's own `Swarm`, `Schedule` and `Bypass`. Modelled here are only
the links, which connections share max-min fairly, and the time that a request takes. Processors are
taken to be infinitely fast, and nothing is fitted to a measurement.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from weightwire.fabric.bypass import COMPLETE, Bypass
from weightwire.fabric.schedule import Schedule
from weightwire.fabric.swarm import Swarm, seated, suffices
from weightwire.memory.buffers import MAX_SLOT_BYTES
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.protocol.peer_pb2 import Mark, Progress
from weightwire.settings import LEVELS
from weightwire.transfer.serving.session import WAIT_SECONDS

_PAYLOAD_SHARE = 1448 / 1514  # Of a full Ethernet frame of TCP.
_STEP_SECONDS = 0.002
_TICK_SECONDS = 0.1
_SHARING_ROUNDS = 6
_CRUMB_BYTES = 0.01


@dataclass
class Host:
    name: str
    mbit: float
    rack: str = ""
    joins_at: float | None = None  # A source does not join: it has everything.
    dies_at: float = math.inf
    serves: bool = True


@dataclass
class Outcome:
    finished_at: dict[str, float]
    arrivals: dict[str, np.ndarray]  # For each reader, how often each block was accepted.
    uplink_bytes: dict[str, int]  # Into each rack.

    @property
    def seconds(self):
        return max(self.finished_at.values())


@dataclass(eq=False)
class _Node:
    host: Host
    number: int
    listing: Holder
    arrivals: np.ndarray
    front_bytes: int
    schedule: Schedule | None = None
    swarm: Swarm | None = None
    picks: dict = field(default_factory=dict)
    shunned: set = field(default_factory=set)
    bypass: Bypass = field(default_factory=Bypass)
    upstream: list = field(default_factory=list)
    lanes: dict = field(default_factory=dict)  # By source, and so is:
    told: dict = field(default_factory=dict)
    waiting: list = field(default_factory=list)  # Other readers' lanes.
    followed: bool = False
    dead: bool = False


@dataclass(eq=False)
class _Lane:
    reader: _Node
    source: _Node
    claim: object = None
    slot: int | None = None
    closed: bool = False


class _Links:
    """Bytes in flight, in slots. Each crosses up to four links, and each link is a token bucket."""

    def __init__(self, mbits, burst_bytes, slots):
        self._capacity = np.append(np.array(mbits, float) * 1e6 / 8 * _PAYLOAD_SHARE, 1e30)
        self._burst = burst_bytes * _PAYLOAD_SHARE
        self._saved = np.full(len(self._capacity), self._burst)
        self._paths = np.zeros((4, slots), dtype=np.int64)
        self._left = np.zeros(slots)
        self._busy = np.zeros(slots, dtype=bool)
        self._vacant = list(range(slots))

    def start(self, path, nbytes):
        slot = self._vacant.pop()
        self._paths[:, slot] = [*path, *[len(self._capacity) - 1] * (4 - len(path))]
        self._left[slot], self._busy[slot] = nbytes, True
        return slot

    def stop(self, slot):
        self._busy[slot] = False
        self._vacant.append(slot)

    def advance(self, seconds):
        """Returns the slots that have finished."""
        slots = np.flatnonzero(self._busy)
        paths, allowed = self._paths[:, slots], self._saved + seconds * self._capacity
        sent = np.minimum(_shares(paths, allowed), self._left[slots])
        self._left[slots] -= sent
        used = np.bincount(paths.ravel(), np.tile(sent, 4), len(allowed))
        self._saved = np.clip(allowed - used, 0, self._burst)
        return slots[self._left[slots] <= 0].tolist()


def _shares(paths, allowed):
    """Share out what is spare among those whose links all have some, a few times over."""
    spare, shares = allowed.copy(), np.zeros(paths.shape[1])
    for _ in range(_SHARING_ROUNDS):
        growing = np.flatnonzero((spare[paths] > _CRUMB_BYTES).all(axis=0))
        if not len(growing):
            break
        crossed = paths[:, growing]
        count = np.bincount(crossed.ravel(), minlength=len(spare))
        more = (spare / np.maximum(count, 1))[crossed].min(axis=0)
        shares[growing] += more
        spare -= np.bincount(crossed.ravel(), np.tile(more, 4), len(spare))
    return shares


class Simulation:
    def __init__(self, hosts, lengths, *, uplink_mbit=None, burst_bytes=0, round_trip=0.0002):
        self._lengths, self._round_trip = lengths, round_trip
        self._racks = sorted({host.rack for host in hosts})
        self._nodes = {host.name: self._node(host, n) for n, host in enumerate(hosts)}
        uplinks = [uplink_mbit or max(host.mbit for host in hosts)] * len(self._racks)
        rates = np.repeat([host.mbit for host in hosts] + uplinks, 2)
        self._links = _Links(rates, burst_bytes, 10 * len(hosts))
        self._sending, self._listed = {}, {}
        self._events, self._order, self._tickets = [], itertools.count(), itertools.count(1)
        self._now, self._unfinished = 0.0, 0
        self._outcome = Outcome({}, {}, dict.fromkeys(self._racks, 0))
        for node in self._nodes.values():
            if node.host.joins_at is None:
                self._listed[node.host.name] = node.listing
            else:
                self._unfinished += 1
                self._outcome.arrivals[node.host.name] = node.arrivals
                self._after(node.host.joins_at, self._join, node)
            if node.host.dies_at < math.inf:
                self._after(node.host.dies_at, self._die, node)

    def run(self, limit=600):
        while self._unfinished and self._now < limit:
            while self._events and self._events[0][0] <= self._now:
                _, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
            self._now += _STEP_SECONDS
            for lane in [self._sending[slot] for slot in self._links.advance(_STEP_SECONDS)]:
                if not lane.closed:
                    self._deliver(lane)
        return self._outcome

    def _node(self, host, number):
        is_source, nbytes = host.joins_at is None, int(self._lengths.sum())
        listing = Holder(
            id=host.name,
            name=host.name,
            machine=host.name,
            address=f"{host.name}:1",
            transports=["tcp"] if host.serves else [],
            place={"rack": host.rack} if host.rack else {},
            nbytes=nbytes,
            whole=is_source,
        )
        if not is_source:
            listing.reading.levels[:] = LEVELS
        arrivals = np.full(len(self._lengths), int(is_source))
        return _Node(host, number, listing, arrivals, COMPLETE if is_source else 0)

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self._now + seconds, next(self._order), action, arguments))

    def _list(self, node, picks):
        node.listing = seated(node.listing, node.listing.reading.key, picks)
        self._listed[node.host.name] = node.listing

    def _join(self, node):
        if node.dead:
            return
        node.swarm = Swarm(self._listed.values())
        seat = node.swarm.seat(node.listing, next(self._tickets))
        node.listing.reading.key[:] = seat.key
        node.schedule = Schedule(np.arange(len(self._lengths)), self._lengths)
        self._list(node, seat.picks)
        for name, picks in seat.moved.items():
            self._list(self._nodes[name], picks)  # It hears of this with its next heartbeat.
        self._after(3 * self._round_trip, self._tick, node)

    def _die(self, node):
        if not node.dead and node.front_bytes != COMPLETE:
            self._unfinished -= 1
        node.dead = True
        for source in list(node.lanes):
            self._close(node, source)
        for other in self._nodes.values():
            if node.host.name in other.lanes:
                self._close(other, node.host.name)
                self._after(self._round_trip, self._tend, other)

    def _tick(self, node):
        if not node.dead and node.front_bytes != COMPLETE:
            node.listing.reading.verified_bytes = node.listing.nbytes - node.schedule.missing_bytes
            if (listed := dict(node.listing.reading.sources)) != node.picks:
                node.picks, node.swarm = listed, Swarm(self._listed.values())
            self._tend(node)
            self._after(_TICK_SECONDS, self._tick, node)

    def _tend(self, node):
        if node.dead or node.front_bytes == COMPLETE:
            return
        bypass, picks, now = node.bypass, node.picks, self._now

        def allowed(name):
            return name not in node.shunned and suffices(node.listing, self._listed[name])

        for name in node.told.keys() & node.lanes.keys():
            bypass.told(name, node.told[name], now)
        node.upstream = bypass.line(picks, now)
        if bypass.trial and self._nodes[bypass.trial.rival].dead:
            node.shunned.add(bypass.trial.rival)
            bypass.call_off(now)
        bypass.judge(picks, now)
        if bypass.won:
            node.shunned.add(bypass.trial.laggard)
            picks = bypass.switch(picks)
        while dead := [name for name in picks if self._nodes[name].dead]:
            node.shunned.update(dead)
            picks = node.swarm.repair(node.listing, picks, node.shunned)
        if not picks:  # A real reader watches the coordinator, and retries those that lagged.
            node.shunned = {name for name in node.shunned if self._nodes[name].dead}
            node.swarm = Swarm(self._listed.values())
            picks = node.swarm.repair(node.listing, picks, node.shunned)
        if picks != node.picks:
            node.picks = picks
            self._list(node, picks)
            node.listing.reading.avoided[:] = node.shunned
        bypass.consider(picks, node.front_bytes, allowed, now)
        if bypass.trial:
            bypass.began(now)
        self._staff(node, picks | ({bypass.trial.rival: 1} if bypass.trial else {}))

    def _staff(self, node, feeds):
        for name in [name for name, lanes in node.lanes.items() if len(lanes) != feeds.get(name)]:
            self._close(node, name)
        for name in sorted(feeds.keys() - node.lanes.keys()):
            if not (source := self._nodes[name]).dead:
                source.followed = True
                node.schedule.add(name, np.arange(len(self._lengths)), MAX_SLOT_BYTES)
                node.schedule.tune(name, feeds[name], self._round_trip)
                node.lanes[name] = [_Lane(node, source) for _ in range(feeds[name])]
        for lane in itertools.chain(*node.lanes.values()):
            self._ask(lane)

    def _close(self, node, name):
        for lane in node.lanes.pop(name):
            lane.closed = True
            if lane.slot is not None:
                self._links.stop(lane.slot)
            if lane.claim is not None:
                node.schedule.give_back(lane.claim)
        node.schedule.remove(name)
        node.told.pop(name, None)

    def _ask(self, lane):
        if not lane.closed and lane.claim is None:
            node = lane.reader
            node.schedule.relayed = node.followed or lane.source.front_bytes != COMPLETE
            lane.claim = node.schedule.take(lane.source.host.name, self._now)
            if lane.claim is None:
                if rest := node.schedule.rest_left(lane.source.host.name, self._now):
                    self._after(rest, self._ask, lane)
            elif not self._send_if_verified(lane):
                lane.source.waiting.append(lane)
                self._after(WAIT_SECONDS, self._not_yet, lane, lane.claim)

    def _send_if_verified(self, lane):
        source, reader = lane.source, lane.reader
        if not source.arrivals[lane.claim.parcels].all():
            return False
        path = [2 * source.number, 2 * reader.number + 1]
        if source.host.rack != reader.host.rack:
            out, into = (
                len(self._nodes) + self._racks.index(n.host.rack) for n in (source, reader)
            )
            path += [2 * out, 2 * into + 1]
        self._reply(lane)
        lane.slot = self._links.start(path, lane.claim.nbytes)
        self._sending[lane.slot] = lane
        return True

    def _reply(self, lane):
        source = lane.source
        own = Mark(holder_id=source.host.name, front_bytes=source.front_bytes)
        progress = Progress(line=[own, *source.upstream], receiving=bool(source.lanes))
        lane.reader.told[source.host.name] = progress

    def _not_yet(self, lane, claim):
        if not lane.closed and lane.claim is claim and lane.slot is None:
            lane.source.waiting.remove(lane)
            lane.reader.schedule.decline(claim, self._now)
            self._reply(lane)
            self._heard(lane, 0)

    def _deliver(self, lane):
        node, claim = lane.reader, lane.claim
        self._links.stop(lane.slot)
        node.schedule.finish(claim, self._now)
        node.arrivals[claim.parcels] += 1
        node.front_bytes = node.schedule.front_bytes
        if lane.source.host.rack != node.host.rack:
            self._outcome.uplink_bytes[node.host.rack] += claim.nbytes
        node.waiting = [w for w in node.waiting if not (w.closed or self._send_if_verified(w))]
        self._heard(lane, claim.nbytes)
        if not node.schedule.missing_bytes:
            self._finish(node)

    def _heard(self, lane, nbytes):
        node, source = lane.reader, lane.source
        lane.claim = lane.slot = None
        node.bypass.heard(source.host.name, node.told[source.host.name], nbytes, self._now)
        node.upstream = node.bypass.line(node.picks, self._now)
        if node.bypass.trial and node.bypass.trial.rival == source.host.name:
            self._tend(node)
        self._after(self._round_trip, self._ask, lane)

    def _finish(self, node):
        for source in list(node.lanes):
            self._close(node, source)
        node.front_bytes, node.listing.whole = COMPLETE, True
        node.listing = Holder.FromString(node.listing.SerializeToString())
        node.listing.ClearField("reading")
        if node.host.serves:
            self._listed[node.host.name] = node.listing
        else:
            del self._listed[node.host.name]
        self._outcome.finished_at[node.host.name] = self._now
        self._unfinished -= 1


def fan_out(readers, mbit, lengths, racks=0, **links):
    """One source, and readers that join within a few milliseconds of each other, rack by turns."""
    hosts = [
        Host(f"h{n}", mbit, f"r{n % racks}" if racks else "", 0.001 * n if n else None)
        for n in range(readers + 1)
    ]
    return Simulation(hosts, lengths, **links).run()
