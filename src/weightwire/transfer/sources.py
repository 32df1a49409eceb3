"""Which sources one pull has open, and how long it goes on trying.

In order of preference: its picks, each of which has all that it wants; holders of only some of it;
storage; and those that have failed, again and with backoff. Time counts against `timeout` only
while the pull lacks sources, or they have nothing to send. Only bytes that arrive reset it.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Self, TypeVar

from weightwire import storage
from weightwire.errors import Unauthorized, Unavailable, WeightwireError
from weightwire.fabric.bypass import Bypass
from weightwire.fabric.swarm import FEEDS, Picks, is_complete, may_read, suffices
from weightwire.layout.manifest import Manifest
from weightwire.memory.digests import SUM64
from weightwire.protocol.coordinator_pb2 import Holder, Name, Record
from weightwire.protocol.directory_client import MIN_ATTEMPT_SECONDS
from weightwire.protocol.names import show, storage_content
from weightwire.storage.base import Origin
from weightwire.telemetry import Stopwatch
from weightwire.transfer.dialer import Dialer
from weightwire.transfer.fill import Fill
from weightwire.transfer.node import Node
from weightwire.transfer.relay import Relay
from weightwire.transfer.roster import Roster
from weightwire.transfer.source import Source, Stuck
from weightwire.transfer.stored import StorageSource
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_BYTES_PER_SOURCE = 4 << 20  # Less is not worth a handshake.
_MAX_RETRIES_AT_ONCE = 32
_MAX_NAMED = 64
_SHORTEST_ATTEMPT_SECONDS = 0.01
_T = TypeVar("_T")
_Useful = Callable[[Manifest], bool]


class Sources:
    """Pins a version on entry, and closes every source on exit. Runs on the pull's own thread."""

    def __init__(
        self, node: Node, name: Name, origin: Origin | None, timeout: float, clock: Stopwatch
    ) -> None:
        self.began_writing = False
        self.reads_from_relay = False
        self.excluded: Collection[str] = ()  # Holders that serve the destination itself.
        self.relay = Relay()
        self._woken = threading.Event()
        self.wake = self._woken.set
        self.roster = Roster(node, name, self.relay, self.wake)
        self._node, self._name, self._origin, self._clock = node, name, origin, clock
        self._timeout = timeout
        self._allowance = timeout or MIN_ATTEMPT_SECONDS  # Even 0 gets one real attempt.
        self._dialer = Dialer(node, self.relay, max(timeout, MIN_ATTEMPT_SECONDS), self.wake)
        self._digest_kind = ""
        self._picks: Picks = {}
        self._avoided: set[str] = set()
        self._relayed: set[str] = set()  # Those that were still reading when we dialled them.
        self._stored: StorageSource | None = None
        self._storage_error = ""
        self._may_pin_again = self._relays_failed_us = False
        self._lacking = self._starving = False
        self._spent = 0.0
        self._bypass, self._bypass_lock = Bypass(), threading.Lock()

    def __enter__(self) -> Self:
        if self._origin is not None:
            self.roster.pin_checkpoint(self._origin)
        else:
            self.roster.await_version(self._timeout)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
        self.roster.leave(announced=False)

    @property
    def record(self) -> Record:
        return self.roster.record

    @property
    def fallbacks(self) -> list[str]:
        stored = [f"storage was passed over: {self._storage_error}"] if self._storage_error else []
        return self.roster.notes + self._dialer.fallbacks + stored

    def join(self, digest_kind: str) -> None:
        """Once `roster.me` says what is wanted. The kind tells whether that is on a device."""
        self._digest_kind, self._dialer.on_device = digest_kind, digest_kind == SUM64
        self.roster.me.reading.avoided[:] = sorted(self.excluded)
        self._avoided = set(self.excluded)
        with self._clock.during("discovery"):
            self.roster.join()

    def catalog(self, wanted: Manifest | None = None, *, headers_only: bool = False) -> Manifest:
        """The version's tensors. With `headers_only`, storage is not asked to fetch them."""

        def first(sources: list[Source]) -> Manifest | None:
            if sources:
                return sources[0].catalog
            origin = self._storage() if headers_only and self._out_of_peers() else None
            return origin.catalog() if origin else None

        def useful(held: Manifest) -> bool:
            return wanted is None or not held.row_of.keys().isdisjoint(wanted.names)

        # Nothing depends on the record yet, so a newer one under this name does just as well.
        self._may_pin_again = self._origin is None
        catalog = self._until(first, useful, anyone=True, from_storage=not headers_only)
        self._may_pin_again = False
        return catalog

    def cover(self, fill: Fill) -> None:
        self._until(lambda sources: fill.is_covered_by(sources) or None, fill.gains_from)

    def ask_complete(self, ask: Callable[[list[Source]], _T | None], useful: _Useful) -> _T:
        """Open sources that are not relays until `ask` makes something of them."""
        return self._until(lambda _: ask(self._usable(relays=False)), useful)

    def tend(self, fill: Fill, *, relays: bool) -> dict[Source, int]:
        """Keep a transfer supplied. Returns the sources to read from now, with their feeds."""
        self._dialer.collect()
        self._run_trial()
        self._dial_picks()
        found = self._usable(relays)
        self._lacking = not fill.is_covered_by(found)
        if self._lacking:
            self._find_more(fill.gains_from, anyone=False, from_storage=True)
            found = self._usable(relays)
        self.roster.watch_holders(self._lacking)
        self._check_time()

        wanted = self._wanted()
        feeds = {source: wanted[source.id] for source in found if source.id in wanted}
        if not (feeds and len(feeds) == len(wanted) and fill.is_covered_by(feeds)):
            # The others stay until those that replace them have answered.
            others = [s for s in found if s not in feeds and fill.gains_from(s.manifest)]
            feeds |= dict.fromkeys(others, max(FEEDS // max(len(others), 1), 1))
        self.reads_from_relay = any(self._is_relay(source.id) for source in feeds)
        return feeds

    def heard(self, source: Source, nbytes: int) -> bool:
        """From a lane: a source sent `nbytes`, or "not yet". Returns whether to go on with it."""
        self._starving = not nbytes
        if nbytes:
            self._spent = 0
        if source is self._stored:
            return True
        with self._bypass_lock:
            now, bypass, picks = time.monotonic(), self._bypass, self._picks
            bypass.heard(source.id, source.progress, nbytes, now)
            self.relay.upstream = bypass.line(picks, now)
            if bypass.trial is None or bypass.trial.rival != source.id:
                return True
            bypass.judge(picks, now)
            if bypass.won:
                self.wake()
            return bypass.trial is not None

    def wait(self) -> None:
        began = time.monotonic()
        seconds = min(_TICK_SECONDS, self._dialer.next_event() - began)
        if counts := self._lacking or self._starving:
            seconds = min(seconds, self._allowance - self._spent)
        spent = self._spent
        self._woken.wait(max(seconds, 0))
        self._woken.clear()
        if counts and self._spent == spent and (self._lacking or self._starving):
            self._spent += time.monotonic() - began

    def open_sources(self) -> list[Source]:
        return [*self._dialer.open.values(), *([self._stored] if self._stored else [])]

    def drop(self, source: Source, error: LinkError | None) -> None:
        """Close a source that nothing reads from any more. An error is held against it."""
        if source is self._stored:
            self._stored, self._storage_error = None, str(error or "")
        else:
            self._dialer.drop(source.id, error)

    def close(self) -> None:
        self._dialer.close()
        self._stored = None
        self.roster.watch_holders(False)

    def _until(
        self,
        enough: Callable[[list[Source]], _T | None],
        useful: _Useful,
        *,
        anyone: bool = False,
        from_storage: bool = True,
    ) -> _T:
        while (result := enough(self._usable(relays=True))) is None:
            for holder_id in self._dialer.condemned():
                self._dialer.drop(holder_id, None)
            self._lacking, found = True, self.open_sources()
            self._dial_picks()
            self._find_more(useful, anyone=anyone, from_storage=from_storage)
            if self.open_sources() != found or (
                not from_storage and self._out_of_peers() and self._storage()
            ):
                continue
            self.roster.watch_holders(not self._dialer.on_first_attempt())
            self._check_time()
            with self._clock.during("handshake" if self._dialer.dialling else "discovery"):
                self.wait()
            self._dialer.collect()
        self._lacking = False
        self.roster.watch_holders(False)
        return result

    def _usable(self, relays: bool) -> list[Source]:
        failed = self._dialer.condemned()
        found = (source for source in self.open_sources() if source.id not in failed)
        return [source for source in found if relays or source.id not in self._relayed]

    def _wanted(self) -> Picks:
        """The picks that are worth dialling for this many bytes, and any rival on trial."""
        if self._stored is not None:
            return {}
        count = max(self.roster.me.nbytes // _BYTES_PER_SOURCE, 1)
        wanted = dict(sorted(self._picks.items(), key=lambda pick: -pick[1])[:count])
        if (trial := self._bypass.trial) is not None:
            wanted.setdefault(trial.rival, 1)
        return wanted

    def _shunned(self) -> set[str]:
        shunned = self._dialer.shunned() | set(self.excluded)
        if self._relays_failed_us:
            shunned |= set(filter(self._is_relay, self.roster.swarm.members))
        return shunned

    def _dial_picks(self) -> None:
        roster = self.roster
        if roster.newer is not None and self._may_pin_again:
            self._dialer.close()
            self._picks = {}
            roster.pin(roster.newer)
        if (assigned := roster.take_assignment()) is not None:
            self._picks = assigned
        while self._stored is None:
            shunned, swarm, picks = self._shunned(), roster.swarm, self._picks
            if not picks or not shunned.isdisjoint(picks) or picks.keys() - swarm.members.keys():
                picks = swarm.repair(roster.me, picks, shunned)
            self._adopt(picks)
            for holder_id in self._wanted():
                if holder_id in swarm.members:
                    self._dial(swarm.members[holder_id])
            if self._shunned().isdisjoint(picks):  # A listing alone can rule a holder out.
                return

    def _adopt(self, picks: Picks) -> None:
        avoided = self._dialer.shunned() | set(self.excluded)
        if (picks, avoided) != (dict(self.roster.me.reading.sources), self._avoided):
            self.roster.report(picks, avoided)
        self._picks, self._avoided = picks, avoided

    def _dial(self, holder: Holder) -> None:
        left = self._allowance - self._spent
        if left >= _SHORTEST_ATTEMPT_SECONDS or not self._spent:
            seconds = min(self._node.settings.dial_timeout, left)
            if holder.id not in self._dialer.in_hand():
                (self._relayed.discard if is_complete(holder) else self._relayed.add)(holder.id)
            self._dialer.dial(holder, self.record.content, seconds)

    def _find_more(self, useful: _Useful, *, anyone: bool, from_storage: bool) -> None:
        if self._wanted().keys() - self._dialer.open.keys():
            return  # One of our picks will do, and is about to answer.
        while fresh := self._best_of_each_manifest(useful, anyone):
            before = self._shunned()
            for holder in fresh:
                self._dial(holder)
            if self._shunned() == before:
                break
        if from_storage and self._out_of_peers() and self._open_storage():
            return
        failed = map(self.roster.swarm.members.get, self._dialer.retriable())
        for holder in filter(None, failed) if self._timeout else ():
            if may_read(self.roster.me, holder) and self._dialer.dialling < _MAX_RETRIES_AT_ONCE:
                self._dial(holder)

    def _best_of_each_manifest(self, useful: _Useful, anyone: bool) -> list[Holder]:
        """Holders with one manifest are alike, so one of them is enough to dial."""
        me, swarm, shunned = self.roster.me, self.roster.swarm, self._shunned()
        in_hand = [swarm.members.get(i) for i in self._dialer.in_hand() if i not in shunned]
        taken = {holder.manifest for holder in in_hand if holder and holder.id not in self._relayed}
        groups = defaultdict(list)
        for holder in swarm.members.values():
            if is_complete(holder) and holder.id not in shunned and holder not in in_hand:
                groups[holder.manifest].append(holder)
        if any(h and h.id not in self._relayed and suffices(me, h) for h in in_hand):
            digests = []
        elif whole := [d for d, group in groups.items() if any(suffices(me, h) for h in group)]:
            digests = whole[:1]
        elif anyone and not me.nbytes:
            digests = [] if taken else list(groups)[:1]
        else:
            known = {d: self._node.known_manifest(d) for d in groups.keys() - taken}
            digests = [d for d, manifest in known.items() if manifest is None or useful(manifest)]
            if anyone and not (digests or taken):
                digests = list(groups)[:1]
        best = (swarm.choose(me, 1, (), groups[digest]) for digest in digests)
        return [swarm.members[holder_id] for picks in best for holder_id in picks]

    def _out_of_peers(self) -> bool:
        """Whether every holder that could help has been tried, or half our time has gone on it."""
        if self._spent >= self._allowance / 2:
            return True
        if self._dialer.on_first_attempt():
            return False
        me, shunned = self.roster.me, self._shunned()
        tried = shunned | set(self._dialer.in_hand())
        return bool(self._dialer.open) or not any(
            member.id not in tried and (is_complete(member) or suffices(me, member))
            for member in self.roster.swarm.members.values()
        )

    def _storage(self) -> Origin | None:
        """The checkpoint, which another process's `resolve` or `load` may have pinned."""
        name = self._name
        if self._storage_error or self.record.content != storage_content(name.version):
            return None
        if self._origin is None:
            try:
                self._origin = storage.pin_again(name.model, name.version, self._timeout)
            except WeightwireError as error:
                log.warning("%s. Only a peer can supply it.", error)
                self._storage_error = str(error)
        return self._origin

    def _open_storage(self) -> bool:
        if self._stored is not None or (origin := self._storage()) is None:
            return False
        with self._clock.during("wire"), self.relay.receiving():  # A download happens here.
            self._stored = StorageSource(origin, self._digest_kind)
        self._adopt({})
        return True

    def _is_relay(self, holder_id: str) -> bool:
        member = self.roster.swarm.members.get(holder_id)
        return member is not None and not is_complete(member)

    def _run_trial(self) -> None:
        me, members, shunned = self.roster.me, self.roster.swarm.members, self._shunned()

        def allowed(holder_id: str) -> bool:
            holder = members.get(holder_id)
            return holder is not None and holder_id not in shunned and suffices(me, holder)

        with self._bypass_lock:
            now, bypass = time.monotonic(), self._bypass
            for source in self._dialer.open.values():
                bypass.told(source.id, source.progress, now)
            self.relay.upstream = bypass.line(self._picks, now)
            if (trial := bypass.trial) is not None and not allowed(trial.rival):
                bypass.call_off(now)
            bypass.judge(self._picks, now)
            if bypass.won and (trial := bypass.trial) is not None:
                self._dialer.condemn(trial.laggard, Stuck("it lagged behind its own source"))
                self._picks = bypass.switch(self._picks)
            bypass.consider(self._picks, self.relay.front_bytes, allowed, now)
            if bypass.trial is not None and bypass.trial.rival in self._dialer.open:
                bypass.began(now)
            line = self.relay.upstream
        if len(line) > 1 and (parent := members.get(line[0].holder_id)) is not None:
            moved = not is_complete(parent) and line[1].holder_id not in parent.reading.sources
            if moved or any(mark.holder_id not in members for mark in line):
                self.roster.ask_for_members()

    def _check_time(self) -> None:
        """Raises once there is no time left, or nothing left to wait for."""
        self._node.require_open()
        if not (self._lacking or self._starving):
            return
        relays = [holder_id for holder_id in self._dialer.in_hand() if self._is_relay(holder_id)]
        if relays and not self._relays_failed_us and self._spent >= self._allowance / 2:
            # Whatever they are waiting for, we may be able to reach what they cannot.
            self._relays_failed_us = True
            for holder_id in relays:
                self._dialer.condemn(holder_id, Stuck(f"it sent nothing for {self._spent:.3g} s"))
            self.wake()
        elif self._spent >= self._allowance:
            self._dialer.give_up()
            raise self._explain()
        elif self._lacking and self._is_hopeless():
            try:
                if self.roster.look():
                    return
            except Unavailable as error:
                log.debug("No news of %s: %s", show(self._name), error)
            raise self._explain()

    def _is_hopeless(self) -> bool:
        if self._dialer.dialling or self._dialer.condemned() or self._woken.is_set():
            return False
        if not self._timeout:
            return True
        replaced = self.roster.newer is not None and not self._may_pin_again
        return not self._dialer.retriable() and (
            self.began_writing or replaced or self._dialer.refused_for_good()
        )

    def _explain(self) -> WeightwireError:
        answered, stories = self._dialer.account()
        reasons = []
        if self.roster.newer is not None:
            reasons.append("it has been published again with other bytes")
        if answered or stories:
            tally = f"{answered} of {answered + len(stories)} sources answered"
            if answered:
                lack = "hold only part of what is needed" if self._lacking else "sent nothing"
                tally += f", and they {lack}"
            reasons.append(tally)
        reasons += stories[:_MAX_NAMED]
        if len(stories) > _MAX_NAMED:
            reasons.append(f"and {len(stories) - _MAX_NAMED:,} more")
        if self._storage_error:
            reasons.append(f"storage: {self._storage_error}")
        holders = self.roster.swarm.members.keys()
        if not holders.isdisjoint(self.excluded):
            reasons.append("this process serves it from memory that the pull would overwrite")
        why = "; ".join(reasons) or (
            "its holders have only part of what is needed"
            if any(not self._is_relay(holder_id) for holder_id in holders)
            else f"it has had no holder for {self._timeout:g} s, so publish or load it again"
        )
        if self._dialer.all_want_another_token():
            return Unauthorized(
                f"No holder of {show(self._name)} shares this token ({why}): give every process "
                "the same WEIGHTWIRE_TOKEN"
            )
        return Unavailable(f"No source can supply {show(self._name)}: {why}")
