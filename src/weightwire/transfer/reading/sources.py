"""Which sources one pull has open, and how long it goes on trying.

In order of preference: its picks, each of which has all that it wants; holders of only some of it;
storage, the archive or outsiders; and those that have failed, again and with backoff. Time counts
against `timeout` only while it lacks sources, or they send nothing. Only arriving bytes reset it.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

from weightwire.errors import Unavailable, WeightwireError
from weightwire.fabric.partial_holders import worth_a_try, worth_dialling
from weightwire.fabric.swarm import FEEDS, Swarm, may_read, suffices
from weightwire.fabric.swarm_members import is_complete
from weightwire.layout.ledger import Ledger
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import Plan
from weightwire.memory.digests import SUM64
from weightwire.protocol.coordinator_pb2 import Holder, Name, Rank, Record, Version
from weightwire.protocol.link import MIN_ATTEMPT_SECONDS
from weightwire.protocol.names import show, storage_content
from weightwire.storage.reading.origin import Origin
from weightwire.telemetry import Stage, Stopwatch
from weightwire.transfer.discovery.roster import Roster
from weightwire.transfer.node import Node
from weightwire.transfer.origins.last_resorts import LastResorts
from weightwire.transfer.origins.outside import Outside
from weightwire.transfer.reading.accounts import Account, Received
from weightwire.transfer.reading.connections import make_room_for
from weightwire.transfer.reading.dialer import Dialer
from weightwire.transfer.reading.feeds import Feeds
from weightwire.transfer.reading.ranks import catalog_of_ranks, has_unheard_rival, require_agreement
from weightwire.transfer.reading.source import Share, Source, Stuck
from weightwire.transfer.serving.relay import Relay
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_MAX_RETRIES_AT_ONCE = 32
_SHORTEST_ATTEMPT_SECONDS = 0.01
_T = TypeVar("_T")
_MayHelp = Callable[[Manifest | None], bool]
"""Whether a holder with this manifest is worth dialling. `None` is one that we have not seen."""


class Sources:
    """Pins a version on entry, and closes every source on exit. Runs on the pull's own thread."""

    def __init__(
        self,
        node: Node,
        name: Name,
        origin: Origin | Outside | None,
        timeout: float,
        clock: Stopwatch,
    ) -> None:
        self.received = Received()
        self.began_writing = False
        self.reads_from_relay = False
        self.relay = Relay(name.model)
        self._woken = threading.Event()
        self.wake = self._woken.set
        self.roster = Roster(node, name, self.relay, self.wake)
        self._node, self._name, self._origin, self.clock = node, name, origin, clock
        self._timeout = timeout
        self._allowance = timeout or MIN_ATTEMPT_SECONDS  # Even 0 gets one real attempt.
        self._spent = 0.0
        self._dialer = Dialer(node, self.relay, max(timeout, MIN_ATTEMPT_SECONDS), self.wake)
        self._feeds = Feeds(self.roster, self._dialer, self.relay, self.wake)
        self.resorts = LastResorts(
            node, name, origin, timeout, self.roster, self.relay, self.wake, self.received
        )
        self.account = Account(self.roster, self._dialer, self._feeds, self.resorts, self.received)
        self._digest_kind = ""
        self._considered: Swarm | None = None
        self._wants_catalog = self._lacking = self._starving = self._cancelled = False

    def __enter__(self) -> Self:
        if isinstance(self._origin, Outside) and self._origin.stands_alone:
            self.roster.pin(Version(record=self._origin.record))
            self.roster.reached = False
        elif isinstance(self._origin, Outside):
            self.roster.pin_record(self._origin.record, "the outside source")
        elif self._origin is not None:
            content = storage_content(self._origin.version)
            self.roster.pin_record(Record(name=self._name, content=content), "storage")
        else:
            self.roster.await_version(self._timeout)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
        self.roster.leave(announced=False)
        self.resorts.leave()
        self.account.count_fallbacks()

    @property
    def record(self) -> Record:
        return self.roster.record

    def join(self, digest_kind: str, excluded: set[str]) -> None:
        """Once `roster.me` says what is wanted. `excluded` serve the destination itself."""
        self._digest_kind, self._dialer.on_device = digest_kind, digest_kind == SUM64
        self._feeds.excluded = excluded
        self.resorts.offer_help()
        with self.clock.during("discovery"):
            self.roster.join(excluded, self._timeout)

    def catalog(self, wanted: Manifest | None) -> Manifest:
        """The version's tensors, from one who may also have some of `wanted`, or of all."""

        def may_help(held: Manifest | None) -> bool:
            return not (held and wanted and held.row_of.keys().isdisjoint(wanted.names))

        return self._await_catalog(may_help, headers_only=False)

    def description(self) -> Manifest:
        """The version's tensors, from any one holder, or from no more of storage than headers."""
        return self._await_catalog(lambda _: False, headers_only=True)

    def cover(self, ledger: Ledger) -> None:
        """Open sources that have all that is missing, and give the ledger a plan to suit them."""

        def enough(found: list[Source]) -> bool | None:
            if ledger.is_done or ledger.is_covered_by([source.manifest for source in found]):
                return True
            if (plan := self._draft(ledger, found)) is None:
                return None
            ranks = self._ranks_among([s for s in found if ledger.may_gain_from(s.manifest)])
            with self.clock.during("digests"):
                failures = require_agreement(ledger.needs, ranks)
            for source, error in failures.items():
                self.drop(source, error)
                self.wake()
            if failures or (not self.began_writing and has_unheard_rival(self.record, ranks)):
                return None
            ledger.adopt(plan)
            return True

        with self.clock.during("planning"):
            self._until(enough, ledger.may_gain_from)

    def _until(self, enough: Callable[[list[Source]], _T | None], may_help: _MayHelp) -> _T:
        """Open sources until `enough` makes something of them."""
        self._dialer.collect()
        while (result := enough(self.usable())) is None:
            self._lacking = True
            for holder_id in self._dialer.condemned():
                self._dialer.drop(holder_id, None)
            self._pin_again()
            self._dial_picks()
            if self._find_more(may_help):
                continue
            self._check_time()
            stage: Stage = "handshake" if self._dialer.dialling else "discovery"
            with self.clock.during(stage), self.relay.at_a_loss():
                self.wait()
            self._dialer.collect()
        self._lacking = False
        self.roster.watch_holders(False)
        return result

    def tend(self, ledger: Ledger) -> dict[Source, int] | None:
        """Keep a transfer supplied. Returns the sources to read from now, with their feeds.

        `None` says to stop reading and `cover` again: these sources need another plan.
        """

        def suffice(sources: Iterable[Source]) -> bool:
            return ledger.is_covered_by([source.manifest for source in sources])

        self._dialer.collect()
        self._dial_picks()
        self._lacking = not suffice(found := self.usable())
        if self._lacking and self._draft(ledger, found) is not None:
            return None
        if self._lacking and self._find_more(ledger.may_gain_from):
            self._lacking = False
            self.wake()
        self._check_time()

        found, wanted = self.usable(), self._feeds.wanted()
        feeds = {source: wanted[source.id] for source in found if source.id in wanted}
        if not (feeds and len(feeds) == len(wanted) and suffice(feeds)):
            # The others stay until those that replace them have answered.
            others = [s for s in found if s not in feeds and ledger.may_gain_from(s.manifest)]
            feeds |= dict.fromkeys(others, max(FEEDS // max(len(others), 1), 1))
        if (stored := self.resorts.storage.source) in feeds and stored is not None:
            peers = frozenset(source.manifest for source in feeds if source is not stored)
            helpers = self.resorts.helpers.tend(stored, ledger.plan, peers)
            feeds |= dict.fromkeys([stored, *helpers], FEEDS)
        self.reads_from_relay = any(self._feeds.is_relay(source.id) for source in feeds)
        return feeds

    def share_of(self, source: Source) -> Share | None:
        return self.resorts.helpers.share_of(source)

    def heard(self, source: Source, nbytes: int) -> bool:
        """From a lane: a source sent `nbytes`, or "not yet". Returns whether to go on with it."""
        self._starving = not nbytes
        if nbytes:
            self._spent = 0
            self.resorts.helpers.heard(source, nbytes)
        return self._feeds.heard(source, nbytes)

    def wait(self) -> None:
        began, spent = time.monotonic(), self._spent
        seconds = min(_TICK_SECONDS, self._dialer.next_event() - began)
        if counts := self._lacking or self._starving:
            seconds = min(seconds, self._allowance - spent)
        self._woken.wait(max(seconds, 0))
        self._woken.clear()
        if counts and self._spent == spent and (self._lacking or self._starving):
            self._spent += time.monotonic() - began

    def open_sources(self) -> list[Source]:
        return [*self._holders_and_storage(), *self.resorts.helpers.open_sources()]

    def drop(self, source: Source, error: LinkError | None) -> None:
        """Close a source that nothing reads from any more. An error is held against it."""
        if source in self.resorts.helpers.open_sources():
            return self.resorts.drop(source, error)
        self._starving |= error is not None and self.began_writing  # Answering is no progress.
        if source in self.resorts.sources:
            self.resorts.drop(source, error)
        else:
            self._dialer.drop(source.id, error)

    def close(self) -> None:
        self._dialer.close()
        self.resorts.close()
        self.roster.watch_holders(False)
        self._node.connections.sweep()

    def cancel(self) -> None:
        """From any thread: make the wait or transfer under way raise."""
        self._cancelled = True
        self.wake()

    def _await_catalog(self, may_help: _MayHelp, *, headers_only: bool) -> Manifest:
        def first(found: list[Source]) -> Manifest | None:
            if self.resorts.outsiders.catalog is not None:
                return self.resorts.outsiders.catalog
            if (catalog := self._dialer.catalog) is None:
                catalog = self.resorts.storage.catalog
            if catalog is None and found and self.record.shares:
                with self.clock.during("planning"):
                    return catalog_of_ranks(self.record, self.roster.swarm, found, self._node)
            return catalog

        def is_needed(held: Manifest | None) -> bool:
            return may_help(held) or (held is None and bool(self.record.shares))

        self._wants_catalog, self.resorts.storage.headers_only = True, headers_only
        catalog = self._until(first, is_needed)
        self._wants_catalog = self.resorts.storage.headers_only = False
        return catalog

    def _draft(self, ledger: Ledger, found: list[Source]) -> Plan | None:
        """A plan is made once for all who will answer, and not again for each as it does."""
        me, members = self.roster.me, self.roster.swarm.members
        if not found:
            return None
        if not any(s.id not in members or suffices(me, members[s.id]) for s in found):
            self._dial_partial_holders(ledger.may_gain_from)
            # A rank with bytes of its own is worth more patience, for it may contradict the others.
            heard = {"", *(rank.content for rank in self._ranks_among(found).values())}
            attempts = self._dialer.first_attempts() if self._spent < self._allowance / 2 else []
            if any(not late or holder.rank.content not in heard for holder, late in attempts):
                return None
        return ledger.draft([source.manifest for source in found])

    def _ranks_among(self, found: list[Source]) -> dict[Source, Rank]:
        listed = {source: self.roster.swarm.members.get(source.id, Holder()) for source in found}
        ranks = {source: each.rank for source, each in listed.items() if each.HasField("rank")}
        return ranks | {s: rank for s, rank in self.resorts.outsiders.ranks.items() if s in listed}

    def usable(self) -> list[Source]:
        failed = self._dialer.condemned()
        return [source for source in self._holders_and_storage() if source.id not in failed]

    def _holders_and_storage(self) -> list[Source]:
        return [*self._dialer.open.values(), *self.resorts.sources]

    def _pin_again(self) -> None:
        """Until something depends on the record, a newer one under its name does just as well."""
        if (newer := self.roster.newer) and self._wants_catalog and self._origin is None:
            self._dialer.start_afresh()
            self.roster.pin(newer)
            self._feeds.clear()

    def _dial_picks(self) -> None:
        while not self.resorts.sources or self._can_leave_storage():
            self._feeds.update()
            members, wanted = self.roster.swarm.members, self._feeds.wanted()
            for holder in filter(None, map(members.get, wanted)):
                self._dial(holder)
            if self._feeds.shunned().isdisjoint(wanted):  # A listing alone can rule a holder out.
                return

    def _can_leave_storage(self) -> bool:
        """Whether somebody has finished since it was opened, and has all that we want."""
        me, shunned = self.roster.me, self._feeds.shunned()
        finished = filter(is_complete, self.roster.swarm.members.values())
        return any(holder.id not in shunned and suffices(me, holder) for holder in finished)

    def _dial(self, holder: Holder) -> None:
        left = self._allowance - self._spent
        if left >= _SHORTEST_ATTEMPT_SECONDS or not self._spent:
            seconds = min(self._node.settings.dial_timeout, left)
            self._dialer.dial(holder, self.record.content, seconds)

    def _dial_partial_holders(self, may_help: _MayHelp) -> bool:
        """Does nothing, and returns false, while one of our picks is about to answer."""
        self._considered = self.roster.swarm
        if self._feeds.wanted().keys() - self._dialer.open.keys():
            return False
        shunned = None
        while shunned != (shunned := self._feeds.shunned()):
            chosen = worth_dialling(
                self.roster.me,
                self.record,
                self.roster.swarm,
                in_hand := self._dialer.in_hand(),
                shunned,
                lambda digest: may_help(self._node.known_manifest(digest)),
                anyone_will_do=self._wants_catalog,
            )
            make_room_for(len(in_hand) + len(chosen))
            for holder in chosen:
                self._dial(holder)
        return True

    def _dial_past_the_silent(self, may_help: _MayHelp) -> None:
        in_hand = self._dialer.in_hand()
        if chosen := worth_a_try(
            self.roster.swarm,
            in_hand | self._feeds.shunned(),
            [late for _, late in self._dialer.first_attempts()],
            lambda digest: may_help(self._node.known_manifest(digest)),
        ):
            make_room_for(len(in_hand) + len(chosen))
        for holder in chosen:
            self._dial(holder)

    def _find_more(self, may_help: _MayHelp) -> bool:
        """Returns whether storage or an outsider was opened."""
        self._dial_past_the_silent(may_help)
        if not self._dial_partial_holders(may_help):
            return False
        me, swarm = self.roster.me, self.roster.swarm
        if self._has_tried_every_peer() and (
            self._open_storage() or self._open_outsiders(may_help)
        ):
            return True
        failed = map(swarm.members.get, self._dialer.retriable())
        for holder in filter(None, failed) if self._timeout else ():
            if may_read(me, holder) and self._dialer.dialling < _MAX_RETRIES_AT_ONCE:
                self._dial(holder)
        return False

    def _has_tried_every_peer(self) -> bool:
        """Or has spent half its time on them. Ask only after dialling those that are due."""
        return not self._dialer.on_first_attempt() or self._spent >= self._allowance / 2

    def _open_storage(self) -> bool:
        with self.clock.during("wire"), self.relay.receiving():  # Headers are read here.
            if opened := self.resorts.storage.open(self.record, self._digest_kind):
                self._feeds.clear()
        return opened

    def _open_outsiders(self, may_help: _MayHelp) -> bool:
        with self.clock.during("handshake"), self.relay.receiving():
            is_new = self.resorts.adopt_archive()
            if opened := self.resorts.outsiders.open(may_help, self._digest_kind):
                self._feeds.clear()
        return opened or is_new

    def _check_time(self) -> None:
        """Raises once there is no time left, or nothing left to wait for."""
        self._node.require_open()
        if self._cancelled:
            raise Unavailable(f"The reading of {show(self._name)} was cancelled")
        self.roster.watch_holders(self._lacking and not self._dialer.on_first_attempt())
        if not (self._lacking or self._starving):
            return
        relays = list(filter(self._feeds.is_relay, self._dialer.in_hand()))
        if relays and self._feeds.trusts_relays and self._spent >= self._allowance / 2:
            # Whatever they are waiting for, we may be able to reach what they cannot.
            self._feeds.trusts_relays = False
            for holder_id in relays:
                self._dialer.condemn(holder_id, Stuck(f"it sent nothing for {self._spent:.3g} s"))
            self.wake()
        elif self._spent >= self._allowance:
            self._dialer.give_up()
            raise self._failure()
        elif self._lacking and self._is_hopeless():
            try:
                # The roster's own thread may have been the one to hear the news.
                if self.roster.look() or self.roster.swarm is not self._considered:
                    return
                if self._timeout and self.roster.may_lack_holders:
                    return
            except Unavailable as error:
                log.debug("No news of %s: %s", show(self._name), error)
            raise self._failure()

    def _is_hopeless(self) -> bool:
        dialer = self._dialer
        if dialer.dialling or dialer.condemned() or self._woken.is_set():
            return False
        is_gone = self.roster.newer is not None or self.resorts.has_given_up
        return not self._timeout or (
            not dialer.retriable() and (self.began_writing or is_gone or dialer.refused_for_good())
        )

    def _failure(self) -> WeightwireError:
        return self.account.failure(self._name, self._timeout, starved=not self._lacking)
