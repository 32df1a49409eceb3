"""One pull's view of the directory: the version that it pinned, who has it, and its own seat.

After joining, a thread does the talking, so that a coordinator that hangs delays no failover.
"""

import logging
import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial

from weightwire.errors import NotFound, Unavailable, WeightwireError, first_few
from weightwire.fabric.machine import network_id
from weightwire.fabric.schedule import SMALL_BYTES
from weightwire.fabric.swarm import Picks, Swarm, seated
from weightwire.fabric.swarm_members import is_complete
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import show, show_ranks
from weightwire.storage.archive.records import Commit
from weightwire.transfer.discovery.lookup import VersionLookup
from weightwire.transfer.node import Node
from weightwire.transfer.reading.ranks import ranks_awaited
from weightwire.transfer.serving.relay import Relay

log = logging.getLogger(__name__)

FIRST_BEAT_SECONDS = 0.1  # Soon and then often, as a reader is moved only when it has just begun.
BEAT_GROWTH = 1.5
_FIRST_LOOK_SECONDS = 0.02
_LOOK_GROWTH = 1.15
_WATCH_SECONDS = 1.0
_JOIN_SECONDS = 30.0  # A thousand readers that start together are seated one by one.
_MAX_AVOIDED = 256


class Roster:
    def __init__(self, node: Node, name: pb.Name, relay: Relay, wake: Callable[[], None]) -> None:
        self.reached = True
        self.archived: Commit | None = None  # Of the pinned record, if it was there by then.
        self.notes: list[str] = []
        self.newer: pb.Version | None = None  # The name has been published again.
        self.incomplete: list[pb.Version] = []  # Runs that are publishing it again.
        self.may_lack_holders = False  # At the last look, the directory was recovering from a loss.
        self.me = node.listing(relay.id)
        self.me.reading.selector = node.settings.selector
        self.me.reading.levels[:] = node.settings.topology_levels
        self._node, self._name, self._relay, self._wake = node, name, relay, wake
        self._lock = threading.Lock()
        self._tag = ""
        self._assigned: Picks | None = None
        self._wants_holders = self._wants_members = self._wants_readers = False
        self._joined = self._left = self._running = False
        self._poked = threading.Event()
        self._pause = self._longest_pause = _WATCH_SECONDS
        self._rest = 0.0  # What the coordinator asks for between heartbeats, in a large swarm.

    @property
    def record(self) -> pb.Record:
        return self.version.record

    @property
    def is_seated(self) -> bool:
        return self._joined

    def await_version(self, timeout: float) -> None:
        lookup, name = VersionLookup(self._node, timeout), self._name
        while True:
            ask = partial(self._find_few, self._tag)
            reply = lookup.ask_directory(ask, watches=True) or pb.FindReply()
            commit = lookup.ask_archive(lambda archive, retrier: archive.find(name, retrier))
            self._tag, listed = reply.tag, reply.version.record
            if commit and commit.content != listed.content and commit.stamp > listed.stamp:
                reply.version.CopyFrom(pb.Version(record=commit.record))
            if reply.HasField("version"):
                self.reached = lookup.directory_failure is None
                failures = {"no peer was asked": lookup.directory_failure}
                failures["the archive was passed over"] = lookup.archive_failure
                self.notes += [f"{what}: {why}" for what, why in failures.items() if why]
                self.pin(reply.version)
                self.archived = commit if commit and commit.content == self.record.content else None
                return
            lookup.require_archive()
            if lookup.is_over and reply.incomplete:
                runs = first_few(list(map(ranks_awaited, reply.incomplete)), separator="; ")
                raise Unavailable(
                    f"After {timeout:g} s, {show(self._name)} is not complete ({runs}): have "
                    "every rank publish it with the same `run`, and hold it until all have"
                )
            if lookup.is_over:
                if unsaved := lookup.ask_archive(lambda a, retrier: a.unsaved_ranks(name, retrier)):
                    raise Unavailable(
                        f"After {timeout:g} s, {show(name)} is not complete, as the archive lacks "
                        f"{show_ranks(unsaved)}: have every rank save it, with the same `run`"
                    )
                how = "of `peers`" if self._node.settings.peers else "with `weightwire status`"
                raise NotFound(
                    f"Nobody has {show(self._name)} after {timeout:g} s: check the names {how}, "
                    f"or publish it{lookup.aside}"
                )

    def pin_record(self, record: pb.Record, fallback: str) -> None:
        """For a version that exists whether or not anybody holds it."""
        version = pb.Version(record=record)
        try:
            listed = self._find_few("", 0, None).version
        except Unavailable as error:
            log.warning("%s. Going on with %s alone.", error, fallback)
            self.notes.append(f"no peer was asked: {error}")
            self.reached = False
        else:
            if listed.record.content == version.record.content:
                version = listed
        self.pin(version)

    def pin(self, version: pb.Version) -> None:
        with self._lock:
            self.version, self.newer, self.swarm = version, None, Swarm(version.holders)
            self.archived = None
            self.me = seated(self.me, self.me.reading.key, {})
            self.me.reading.content = version.record.content

    def join(self, avoided: Collection[str], timeout: float) -> None:
        """Take a seat among the version's readers. Without one, only complete holders serve us."""
        self.me.reading.avoided[:] = sorted(avoided)[:_MAX_AVOIDED]
        has_seats = self.reached and self._node.coordinator is not None
        if has_seats and not 0 < self.me.nbytes <= SMALL_BYTES:  # 0 is a size not yet known.
            try:
                self._beat(min(timeout, _JOIN_SECONDS))
            except Unavailable as error:
                # For good: if it did get a key, a second one could make a cycle.
                self.notes.append(f"no relay was asked: {error}")
            else:
                self._joined = True
                self._start()

    def note_size(self, nbytes: int) -> None:
        with self._lock:
            self.me.nbytes = nbytes

    def take_assignment(self) -> Picks | None:
        with self._lock:
            picks, self._assigned = self._assigned, None
            return picks

    def report(self, picks: Picks, avoided: Collection[str]) -> None:
        names = sorted(avoided)[:_MAX_AVOIDED]
        with self._lock:
            if self._assigned is not None:
                picks = self._assigned
            if (picks, names) == (dict(self.me.reading.sources), list(self.me.reading.avoided)):
                return
            self.me = seated(self.me, self.me.reading.key, picks)
            self.me.reading.avoided[:] = names
        self._wants_members = True
        self._poked.set()

    def ask_for_members(self) -> None:
        self._wants_members = True

    def watch_holders(self, wanted: bool) -> None:
        was_wanted, self._wants_holders = self._wants_holders, wanted
        if wanted and not was_wanted:
            self._poked.set()
            self._start()

    def watch_readers(self, wanted: bool) -> None:
        """Often at first, when those who start together with us are arriving."""
        was_wanted, self._wants_readers = self._wants_readers, wanted
        if wanted and not was_wanted:
            self._pause = _FIRST_LOOK_SECONDS
            self._poked.set()

    def look(self, wait: float = 0) -> bool:
        """Ask who holds the version now, and say whether there is anything new."""
        reply = self._node.directory.find(self._name, network_id(), self._tag, wait, None)
        listed = reply.version.record
        with self._lock:
            self._tag, known = reply.tag, self.swarm.members
            self.incomplete, self.may_lack_holders = list(reply.incomplete), reply.recovering
            if listed.content == self.record.content:
                complete = {holder.id for holder in known.values() if is_complete(holder)}
                if news := any(holder.id not in complete for holder in reply.version.holders):
                    self.swarm = Swarm([*known.values(), *reply.version.holders])
            elif news := listed.stamp > self.record.stamp > 0 and self.newer is None:
                self.newer = reply.version
        if news:
            self._wake()
        return news

    def leave(self, *, announced: bool) -> None:
        """An announcement gives up the seat by itself."""
        if not self._left:
            self._left = True
            self._poked.set()
            if not announced:
                self._vacate()

    def _find_few(self, tag: str, wait: float, patience: float | None) -> pb.FindReply:
        node, name = self._node, self._name
        with node.following.told_along(name.model) as follower:
            return node.directory.find(
                name, network_id(), tag, wait, patience, few=True, follower=follower
            )

    def _start(self) -> None:
        if not self._running:
            self._running = True
            may_move = self.swarm.may_move(self.me)
            self._pause = FIRST_BEAT_SECONDS if may_move else self._longest_pause / 4
            threading.Thread(target=self._run, name="weightwire-roster", daemon=True).start()

    def _run(self) -> None:
        while True:
            pause = FIRST_BEAT_SECONDS if self._wants_holders else self._pause
            self._poked.wait(max(pause, self._rest))
            self._poked.clear()
            growth = _LOOK_GROWTH if self._wants_readers else BEAT_GROWTH
            self._pause = min(self._pause * growth, self._longest_pause)
            if self._left:
                return
            try:
                if self._joined:
                    self._beat()
                    if self._left:  # That beat may have arrived after the farewell.
                        return self._vacate()
                if self._wants_holders:
                    self.look(min(_WATCH_SECONDS, self._longest_pause))
            except WeightwireError as error:  # Those whom we already know may still do.
                log.debug("No news of %s: %s", show(self._name), error)

    def _beat(self, patience: float | None = None) -> None:
        assert self._node.coordinator is not None
        with self._lock:
            request = pb.JoinRequest(name=self._name, reader=self.me)
        request.wants_members, self._wants_members = self._wants_members, False
        request.wants_members |= self._wants_readers
        sent = request.reader.reading
        sent.verified_bytes = self._relay.verified_bytes
        if self._relay.drained:
            request.reader.ClearField("transports")
        reply = self._node.coordinator.join(request, patience)
        self._longest_pause = reply.heartbeat_seconds or _WATCH_SECONDS
        self._rest = reply.rest_seconds
        with self._lock:
            if reply.reading.content != self.me.reading.content:
                return
            picks = dict(self.me.reading.sources)
            if reply.reading.revision > sent.revision or not (sent.key or picks):
                picks = self._assigned = dict(reply.reading.sources)
            me = seated(self.me, reply.reading.key, picks)
            me.reading.revision = reply.reading.revision
            self._relay.key = tuple(me.reading.key)
            self.me = me  # Before any relay is known, for whom we may read depends on our key.
            if reply.members:
                self._learn(reply.members)
        if reply.members:
            self._wake()

    def _learn(self, members: Iterable[pb.Holder]) -> None:
        """A restarted coordinator knows less than we do, so only readers that have left go."""
        kept = [
            member
            for member in self.swarm.members.values()
            if is_complete(member) or member.id in self.me.reading.sources
        ]
        self.swarm = Swarm([*kept, *members])

    def _vacate(self) -> None:
        if self._joined and self._node.coordinator is not None:
            try:
                self._node.coordinator.leave(pb.Claim(name=self._name, holder_id=self.me.id))
            except WeightwireError as error:
                log.debug("Could not leave: %s", error)  # The seat expires by itself.
