"""The lanes of one pull: threads that carry pieces from its sources, as the schedule deals them.

A piece has one writer. The lane that claimed it gives it back only after its read has returned, and
`run` neither returns nor raises while any lane holds one.
"""

import threading
import time
from dataclasses import dataclass

from weightwire.errors import detached
from weightwire.fabric.schedule import Claim, Schedule
from weightwire.fabric.swarm import FEEDS
from weightwire.layout.columns import Ints
from weightwire.telemetry import progress_listener
from weightwire.transfer.reading.fill import Fill
from weightwire.transfer.reading.source import NotYet, Share, Source
from weightwire.transfer.reading.sources import Sources
from weightwire.transport.channel import LinkError

_BYTES_PER_LANE = 2 << 20  # Less is not worth a thread and a connection.


def read_missing(fill: Fill, sources: Sources, *, is_main: bool) -> None:
    """Only the main fill of a pull is its progress. Others are scratch memory, or a stream's."""
    while True:
        sources.cover(fill.ledger)
        if not len(parcels := fill.missing()):
            return
        with sources.clock.during("wire"):
            if _Lanes(fill, parcels, sources, is_main).run():
                return


@dataclass(eq=False)
class _Link:
    source: Source
    nbytes: int = 0  # What it could supply when it was added, or given its share.
    share: Share | None = None
    lanes_wanted: int = 0
    lanes: int = 0
    reading: int = 0  # The lanes that hold a piece.
    ended: bool = False
    error: LinkError | None = None


class _Lanes:
    def __init__(self, fill: Fill, parcels: Ints, sources: Sources, is_main: bool) -> None:
        self._fill, self._is_main, self._plan = fill, is_main, fill.ledger.plan
        self._sources, self._relay = sources, sources.relay
        self._schedule = Schedule(parcels, self._plan.nbytes[parcels])
        # Progress is in the destination's bytes, so that it means the same all along a relay.
        self._scale = int(self._plan.wanted_bytes[parcels].sum()) / self._schedule.missing_bytes
        self._front_before = self._relay.front_bytes
        self._listener = progress_listener.get()
        self._changed = threading.Condition()
        self._links: dict[Source, _Link] = {}
        self._crashes: list[BaseException] = []

    def run(self) -> bool:
        """Returns false if it stopped early, because the sources that are left need a new plan."""
        try:
            while self._schedule.missing_bytes:
                self._reap()
                if (feeds := self._sources.tend(self._fill.ledger)) is None:
                    self._stop(gently=True)
                    break
                self._staff(feeds)
                self._sources.wait()
                if self._crashes:
                    raise self._crashes[0]
        finally:
            self._stop_regardless()
            crash, self._crashes = self._crashes[:1], []  # Tracebacks keep tensors alive.
        if crash:
            raise crash.pop()
        return not self._schedule.missing_bytes

    def _staff(self, feeds: dict[Source, int]) -> None:
        for source in feeds:
            link, share = self._links.get(source), self._sources.share_of(source)
            if link is None or link.share is not share:
                self._assign(link or _Link(source), share)
        with self._changed:
            for source, link in self._links.items():
                if source not in feeds:
                    self._end(link)
                if link.nbytes and not link.ended:
                    lanes = -(-self._fill.lanes(source) * feeds[source] // FEEDS)
                    link.lanes_wanted = max(min(lanes, link.nbytes // _BYTES_PER_LANE), 1)
                    for _ in range(link.lanes_wanted - link.lanes):
                        link.lanes += 1
                        threading.Thread(
                            target=self._lane, args=(link,), name="weightwire-lane", daemon=True
                        ).start()
        for source in self._sources.open_sources() if self._is_main else ():
            if source not in self._links:
                self._sources.drop(source, None)

    def _assign(self, link: _Link, share: Share | None) -> None:
        source, costs = link.source, None if share is None else share.costs
        serves = (share or self._plan.supply(source.manifest)).parcels
        most, count = self._fill.longest_piece(source)
        with self._changed:
            most = min(most, share.max_bytes) if share else most
            link.nbytes = self._schedule.add(source.id, serves, most, costs, count)
            link.share, self._links[source] = share, link
            self._changed.notify_all()

    def _reap(self) -> None:
        with self._changed:
            over = [link for link in self._links.values() if link.ended and not link.reading]
            for link in over:
                del self._links[link.source]
                self._schedule.remove(link.source.id)
        for link in over:
            self._sources.drop(link.source, link.error)

    def _stop_regardless(self) -> None:
        """Whatever a signal's handler raises meanwhile waits until no lane writes any more."""
        interruptions: list[BaseException] = []
        while True:
            try:
                self._stop()
                break
            except BaseException as error:  # noqa: BLE001  It is raised below.
                interruptions[:] = [error]
        self._reap()
        if interruptions:
            raise interruptions.pop()

    def _stop(self, *, gently: bool = False) -> None:
        with self._changed:
            for link in self._links.values():
                if link.reading and not gently:
                    self._end(link)
                link.lanes_wanted = 0
            self._changed.notify_all()
            self._changed.wait_for(lambda: not any(link.reading for link in self._links.values()))

    def _end(self, link: _Link, error: LinkError | None = None) -> None:
        if not link.ended:
            link.ended, link.error = True, error and detached(error)
            link.source.abort()
            self._changed.notify_all()
            self._sources.wake()

    def _lane(self, link: _Link) -> None:
        while (claim := self._claim(link)) is not None:
            try:
                self._carry(link, claim)
            except BaseException as error:  # noqa: BLE001  `run` raises it.
                with self._changed:
                    self._crashes.append(error)
                    self._end(link)
                    self._sources.wake()
            finally:
                with self._changed:
                    link.reading -= 1
                    if link.ended or not link.lanes_wanted or not self._schedule.missing_bytes:
                        self._changed.notify_all()
                        self._sources.wake()

    def _claim(self, link: _Link) -> Claim | None:
        source, schedule = link.source, self._schedule
        with self._changed:
            while not link.ended and link.lanes <= link.lanes_wanted:
                schedule.relayed = self._relay.followed or self._sources.reads_from_relay
                schedule.tune(source.id, link.lanes_wanted, source.latency)
                if (claim := schedule.take(source.id, now := time.monotonic())) is not None:
                    link.reading += 1
                    return claim
                self._changed.wait(schedule.rest_left(source.id, now))
            link.lanes -= 1
            return None

    def _carry(self, link: _Link, claim: Claim) -> None:
        source = link.source
        try:
            with self._relay.receiving():
                nbytes = self._fill.fetch(source, claim.parcels)
        except (NotYet, LinkError) as error:
            with self._changed:
                self._changed.notify_all()
                if isinstance(error, LinkError):
                    self._schedule.give_back(claim)
                    self._end(link, error)
                else:
                    self._schedule.decline(claim, time.monotonic())
                    if not self._sources.heard(source, 0):
                        self._end(link)
            return
        with self._changed:
            self._schedule.finish(claim, time.monotonic())
            self._sources.received[source.address, source.transport, source.name] += nbytes
            total = self._fill.memory.manifest.nbytes
            done = total - round(self._scale * self._schedule.missing_bytes)
            if self._is_main:
                front = self._front_before + round(self._scale * self._schedule.front_bytes)
                self._relay.advance(done, front)
            if not self._sources.heard(source, round(self._scale * claim.nbytes)):
                self._end(link)
            if self._listener is not None:
                self._listener(done, total)
