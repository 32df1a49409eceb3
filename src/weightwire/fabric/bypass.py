"""When to go round a relay that lags. Pure: no clock.

From below, a slow relay looks just like a good one behind a slow source, and going round a good one
halves everybody's rate. So a reader finds out: when its relay's own source is far ahead, it reads
from there with one lane. A link that is already full gives that lane only a small share, and the
trial ends with its first piece. Only a lane that keeps beating the whole relay replaces it.

Everybody below a laggard is slowed alike, but only the first must move. So a reader looks further
upstream only where its relay has just tried and lost, as a second slow one would.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from weightwire.fabric.swarm import FEEDS
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.protocol.peer_pb2 import Mark, Progress

COMPLETE = -1

_LINE_LENGTH = 4
_PATIENCE_SECONDS = 0.3  # Before the first trial, and with a relay that stands still.
_BACKOFF = 4.0
_MAX_PAUSE_SECONDS = 8.0
_PAUSE_PER_TRIAL = 20
_LOSS_IS_NEWS_SECONDS = 1.0
_SLOW_TRIAL_SECONDS = 0.5  # A reader with a good link has won by then.
_WINS_AFTER_SECONDS = 0.2  # Longer than any burst that a shaped link allows.
_WINS_AFTER_BYTES = 2 * FEEDS * BLOCK_BYTES  # More than the relay has in flight, however slow.
_MARGIN = 1.5
_MEMORY_SECONDS = 1.0
_LAG_SECONDS = 0.3  # Several times what a healthy hop adds.
_LAG_BYTES = 3 * FEEDS * BLOCK_BYTES


class Trial(NamedTuple):
    laggard: str
    rival: str


@dataclass
class _Watch:
    since: float
    moved_at: float
    counted_at: float
    line: list[Mark] = field(default_factory=list)
    credited: int | None = None  # Its progress when it last answered.
    recent: float = 0.0  # Bytes, fading with time.
    losses: dict[str, float] = field(default_factory=dict)  # When each rival last lost.
    pause: float = _PATIENCE_SECONDS
    pace_when_tried: float = 0.0

    def count(self, nbytes: float, now: float) -> None:
        self.recent *= math.exp(min(self.counted_at - now, 0) / _MEMORY_SECONDS)
        self.recent, self.counted_at = self.recent + nbytes, now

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
        self._tried_bytes = self._laggards_bytes = 0
        self._tried_until = 0.0

    def told(self, source: str, progress: Progress, now: float) -> None:
        """What a source last said, perhaps ahead of bytes that are still on their way."""
        if (watch := self._watches.get(source)) is None:
            watch = self._watches[source] = _Watch(now, now, now)
        before, watch.line = _front(watch.line), list(progress.line)
        if _front(watch.line) != before:
            watch.moved_at = now

    def heard(self, source: str, progress: Progress, nbytes: int, now: float) -> None:
        """A source delivered `nbytes`, or with 0 said "not yet"."""
        self.told(source, progress, now)
        watch = self._watches[source]
        if self.trial and source == self.trial.rival:
            self._tried_bytes, self._tried_until = self._tried_bytes + nbytes, now
        before, watch.credited = watch.credited, _front(watch.line)
        if not nbytes and before is not None:
            nbytes = max(watch.credited - before, 0)  # It is behind us, but may be catching up.
        watch.count(nbytes, now)
        if self.trial and source == self.trial.laggard and self._began is not None:
            self._laggards_bytes += nbytes

    def line(self, sources: Collection[str], now: float) -> list[Mark]:
        """What to tell our own readers of the sources upstream."""
        watches = [self._watches[source] for source in sources if source in self._watches]
        if not (watches := [watch for watch in watches if watch.line]):
            return []
        best = max(watches, key=lambda watch: _reach(watch.line[0]))
        tried = {rival for rival, at in best.losses.items() if now - at < _LOSS_IS_NEWS_SECONDS}
        if self.trial and self._began is not None and now - self._began > _SLOW_TRIAL_SECONDS:
            tried.add(self.trial.rival)
        return [
            Mark(
                holder_id=mark.holder_id,
                front_bytes=mark.front_bytes,
                just_tried=mark.holder_id in tried,
            )
            for mark in best.line[: _LINE_LENGTH - 1]
        ]

    def consider(
        self, picks: Mapping[str, int], front: int, allowed: Callable[[str], bool], now: float
    ) -> None:
        """Start a trial if one is due. The caller then opens its rival, and calls `began`."""
        for source in sorted(picks.keys() & self._watches.keys()) if self.trial is None else ():
            watch = self._watches[source]
            pace, stands_still = watch.pace(now), now - watch.moved_at >= _PATIENCE_SECONDS
            pause = _PATIENCE_SECONDS if 2 * pace < watch.pace_when_tried else watch.pause
            for steps, mark in enumerate(watch.line[1:], 1):
                lag = steps * max(_LAG_BYTES, pace * _LAG_SECONDS)
                is_ahead = _reach(mark) > front + lag or (
                    stands_still and _reach(mark) > _reach(watch.line[0])
                )
                if (
                    is_ahead
                    and (steps == 1 or mark.just_tried)
                    and now >= watch.since + _PATIENCE_SECONDS
                    and now >= watch.losses.get(mark.holder_id, -math.inf) + pause
                    and mark.holder_id not in picks
                    and allowed(mark.holder_id)
                ):
                    self.trial = Trial(source, mark.holder_id)
                    self._began, self._tried_bytes, self._laggards_bytes = None, 0, 0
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
            # Both, for it may be in a passing lull, or just recovering from a long one.
            lately = self._laggards_bytes / max(seconds, _WINS_AFTER_SECONDS)
            pace = max(self._watches[trial.laggard].pace(now), lately)
            if self._tried_bytes / seconds <= _MARGIN * pace * FEEDS / picks[trial.laggard]:
                self.call_off(now)
            else:
                self.won = seconds >= _WINS_AFTER_SECONDS and self._tried_bytes >= _WINS_AFTER_BYTES

    def switch(self, picks: Mapping[str, int]) -> dict[str, int]:
        """End a trial that was won. Returns the picks with the rival in the laggard's place."""
        assert self.trial is not None
        (laggard, rival), self.trial, self.won = self.trial, None, False
        return {rival if source == laggard else source: count for source, count in picks.items()}

    def call_off(self, now: float) -> None:
        if self.trial is not None:
            watch = self._watches[self.trial.laggard]
            watch.losses[self.trial.rival], watch.pace_when_tried = now, watch.pace(now)
            watch.pause = min(watch.pause * _BACKOFF, _MAX_PAUSE_SECONDS)
            if self._began is not None:  # On slow links even one piece takes a while.
                watch.pause = max(watch.pause, _PAUSE_PER_TRIAL * (now - self._began))
            self._watches.pop(self.trial.rival, None)
            self.trial, self.won = None, False


def _front(line: list[Mark]) -> int:
    return line[0].front_bytes if line else 0


def _reach(mark: Mark) -> float:
    return math.inf if mark.front_bytes == COMPLETE else mark.front_bytes
