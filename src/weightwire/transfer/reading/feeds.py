"""One pull's picks, kept current as sources fail or lag and as the coordinator moves it."""

import threading
import time
from collections.abc import Callable, Collection

from weightwire.fabric.bypass import COMPLETE, Bypass
from weightwire.fabric.swarm import Picks, suffices
from weightwire.fabric.swarm_members import is_complete
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.transfer.discovery.roster import Roster
from weightwire.transfer.reading.dialer import Dialer
from weightwire.transfer.reading.source import Source, Stuck
from weightwire.transfer.serving.relay import Relay

_BYTES_PER_SOURCE = 4 << 20  # Less is not worth a handshake.


class Feeds:
    """Lanes call `heard`. All else runs on the pull's own thread."""

    def __init__(
        self, roster: Roster, dialer: Dialer, relay: Relay, wake: Callable[[], None]
    ) -> None:
        self.excluded: Collection[str] = ()  # Holders that serve the destination itself.
        self.trusts_relays = True
        self._roster, self._dialer, self._relay, self._wake = roster, dialer, relay, wake
        self._picks: Picks = {}
        self._bypass, self._lock = Bypass(), threading.Lock()

    def wanted(self) -> Picks:
        """The picks that are worth dialling for this many bytes, and any rival on trial."""
        count = max(self._roster.me.nbytes // _BYTES_PER_SOURCE, 1)
        wanted = dict(sorted(self._picks.items(), key=lambda pick: -pick[1])[:count])
        if (trial := self._bypass.trial) is not None:
            wanted.setdefault(trial.rival, 1)
        return wanted

    def shunned(self) -> set[str]:
        shunned = self._dialer.shunned() | set(self.excluded)
        if not self.trusts_relays:
            shunned.update(filter(self.is_relay, self._roster.swarm.members))
        return shunned

    def is_relay(self, holder_id: str) -> bool:
        member = self._roster.swarm.members.get(holder_id)
        return member is not None and not is_complete(member)

    def update(self) -> None:
        assigned = self._roster.take_assignment()
        picks = self._picks if assigned is None else assigned
        swarm, shunned = self._roster.swarm, self.shunned()
        if not picks or not shunned.isdisjoint(picks) or picks.keys() - swarm.members.keys():
            picks = swarm.repair(self._roster.me, picks, shunned)
        self._adopt(self._run_trial(picks, shunned))
        self._check_members()

    def clear(self) -> None:
        with self._lock:
            self._bypass.call_off(time.monotonic())
        self._adopt({})

    def heard(self, source: Source, nbytes: int) -> bool:
        """A source sent `nbytes`, or with 0 said "not yet". Returns whether to go on with it."""
        with self._lock:
            now, bypass, picks = time.monotonic(), self._bypass, self._picks
            bypass.heard(source.id, source.progress, nbytes, now)
            self._relay.upstream = bypass.line(picks, now)
            if bypass.trial is None or bypass.trial.rival != source.id:
                return True
            bypass.judge(picks, now)
            if bypass.won:
                self._wake()
            return bypass.trial is not None

    def _adopt(self, picks: Picks) -> None:
        self._picks = picks
        self._roster.report(picks, self._dialer.shunned() | set(self.excluded))

    def _run_trial(self, picks: Picks, shunned: set[str]) -> Picks:
        me, members = self._roster.me, self._roster.swarm.members

        def allowed(holder_id: str) -> bool:
            holder = members.get(holder_id)
            return holder is not None and holder_id not in shunned and suffices(me, holder)

        with self._lock:
            now, bypass = time.monotonic(), self._bypass
            for source in self._dialer.open.values():
                bypass.told(source.id, source.progress, now)
            self._relay.upstream = bypass.line(picks, now)
            if bypass.trial is not None and not allowed(bypass.trial.rival):
                bypass.call_off(now)
            bypass.judge(picks, now)
            if bypass.won and bypass.trial is not None:
                self._dialer.condemn(bypass.trial.laggard, Stuck("it lagged behind its own source"))
                picks = bypass.switch(picks)
            bypass.consider(picks, self._relay.front_bytes, allowed, now)
            if bypass.trial is not None and bypass.trial.rival in self._dialer.open:
                bypass.began(now)
        return picks

    def _check_members(self) -> None:
        """If our relay reads from others than we think, we would inherit the wrong ones."""
        line, members = self._relay.upstream, self._roster.swarm.members
        if len(line) > 1 and line[0].front_bytes != COMPLETE:
            believed = members.get(line[0].holder_id, Holder()).reading.sources
            if line[1].holder_id not in believed or line[-1].holder_id not in members:
                self._roster.ask_for_members()
