"""When to go round a relay that lags. Pure: no clock.

From below, a slow relay looks just like a good one behind a slow source, and going round a good one
halves everybody's rate. So a reader finds out: when somebody upstream is far ahead, it reads from
there with one lane. A link that is already full gives that lane only a small share, and the trial
ends with its first piece. Only a lane that keeps beating the whole relay replaces it.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from weightwire.fabric.swarm import FEEDS
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.protocol.peer_pb2 import Mark, Progress

COMPLETE = -1
LINE_LENGTH = 4

_FIRST_TRIAL_SECONDS = 0.3  # For each step upstream, so that the reader nearest the fault is first.
_BACKOFF = 4.0
_MAX_PAUSE_SECONDS = 8.0
_WINS_AFTER_SECONDS = 0.2  # Longer than any burst that a shaped link allows.
_MARGIN = 1.5
_MEMORY_SECONDS = 1.0
_HOP_SECONDS = 0.15  # Well above what a healthy hop adds.
_HOP_BYTES = 2 * FEEDS * BLOCK_BYTES


class Trial(NamedTuple):
    laggard: str
    rival: str


@dataclass
class _Watch:
    since: float
    heard_at: float
    line: list[Mark] = field(default_factory=list)
    recent: float = 0.0
    pause: float = _FIRST_TRIAL_SECONDS
    tried_at: float = -math.inf
    trials: int = 0

    def count(self, nbytes: float, now: float) -> None:
        self.recent = self.recent * math.exp(min(self.heard_at - now, 0) / _MEMORY_SECONDS) + nbytes
        self.heard_at = now

    def pace(self, now: float) -> float:
        self.count(0, now)
        weight = -math.expm1(min(self.since - now, -1e-3) / _MEMORY_SECONDS)
        return self.recent / (_MEMORY_SECONDS * weight)


class Bypass:
    def __init__(self) -> None:
        self.trial: Trial | None = None
        self.won = False
        self._watches: dict[str, _Watch] = {}
        self._began: float | None = None
        self._tried_bytes = 0
        self._tried_until = 0.0

    def heard(self, source: str, progress: Progress, nbytes: int, now: float) -> None:
        """A source delivered `nbytes`, or with 0 said "not yet"."""
        watch = self._watches.setdefault(source, _Watch(now, now))
        if self.trial and source == self.trial.rival:
            self._tried_bytes, self._tried_until = self._tried_bytes + nbytes, now
        before = watch.line[0].verified_bytes if watch.line else None
        watch.line = list(progress.line)
        verified = watch.line[0].verified_bytes if watch.line else 0
        if not nbytes and before is not None:
            nbytes = max(verified - before, 0)  # It is behind us, but may be catching up quickly.
        if not (nbytes or verified or progress.receiving):
            watch.since = now  # It has yet to start.
        watch.count(nbytes, now)

    def line(self, sources: Collection[str]) -> list[Mark]:
        """What to tell our own readers of the sources upstream."""
        lines = (self._watches[source].line for source in sources if source in self._watches)
        return max(lines, key=_reach, default=[])[: LINE_LENGTH - 1]

    def consider(
        self, picks: Mapping[str, int], verified: int, allowed: Callable[[str], bool], now: float
    ) -> None:
        """Start a trial if one is due. The caller then opens its rival, and calls `began`."""
        for source in sorted(picks.keys() & self._watches.keys()) if self.trial is None else ():
            watch = self._watches[source]
            hop = max(_HOP_BYTES, watch.pace(now) * _HOP_SECONDS)
            ahead = [
                (steps, mark.holder_id)
                for steps, mark in enumerate(watch.line)
                if steps
                and mark.holder_id not in picks
                and _bytes(mark) - verified > (steps + 1) * hop
                and allowed(mark.holder_id)
            ]
            if ahead and now >= watch.tried_at + watch.pause:
                steps, rival = ahead[watch.trials % len(ahead)]
                if now >= watch.since + steps * _FIRST_TRIAL_SECONDS:
                    self.trial, self._began, self._tried_bytes = Trial(source, rival), None, 0
                    return

    def began(self, now: float) -> None:
        if self._began is None:
            self._began = self._tried_until = now

    def judge(self, picks: Mapping[str, int], now: float) -> None:
        """Call the trial off, or declare it `won`, if it is decided."""
        if (trial := self.trial) is None:
            return
        if trial.laggard not in picks or trial.rival in picks:
            self.call_off(now)
        elif self._began is not None and not self.won and self._tried_until > self._began:
            seconds = self._tried_until - self._began
            pace = self._watches[trial.laggard].pace(now) * FEEDS / picks[trial.laggard]
            if self._tried_bytes / seconds <= _MARGIN * pace:
                self.call_off(now)
            else:
                self.won = seconds >= _WINS_AFTER_SECONDS

    def switch(self, picks: Mapping[str, int]) -> dict[str, int]:
        """End a trial that was won. Returns the picks with the rival in the laggard's place."""
        assert self.trial is not None
        (laggard, rival), self.trial, self.won = self.trial, None, False
        return {rival if source == laggard else source: count for source, count in picks.items()}

    def call_off(self, now: float) -> None:
        if self.trial is not None:
            watch = self._watches[self.trial.laggard]
            watch.tried_at, watch.trials = now, watch.trials + 1
            watch.pause = min(watch.pause * _BACKOFF, _MAX_PAUSE_SECONDS)
            self._watches.pop(self.trial.rival, None)
            self.trial, self.won = None, False


def _bytes(mark: Mark) -> float:
    return math.inf if mark.verified_bytes == COMPLETE else mark.verified_bytes


def _reach(line: list[Mark]) -> float:
    return _bytes(line[0]) if line else 0
