"""Tells the coordinator what this client holds, wants and has finished, for `wait_for_readers`."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from weightwire.errors import WeightwireError
from weightwire.protocol.coordinator_pb2 import Follower, Held, Name, Record
from weightwire.protocol.directory_client import FIRST_FOLLOW_SECONDS, DirectoryClient
from weightwire.transfer.serving.offer import Offer

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.02  # A pull that is over by then costs one call, and not two.
_LINGER_SECONDS = 5.0  # Between the end of a `wait` and the pull that follows it.
_RETRY_SECONDS = 1.0
_CARRIED_INTERVALS = 1.25  # So that the holder's next heartbeat comes first.
_MAX_FINISHED = 256
_MAX_IDLE_MODELS = 1024
_stamp_of = attrgetter("stamp")


@dataclass
class _Interest:
    held: dict[str, Held] = field(default_factory=dict)
    # By variant. Nothing notices when such a holding is overwritten, so only the last one counts.
    unserved: dict[str, str] = field(default_factory=dict)
    wanted: list[Name] = field(default_factory=list)
    waits: list[int] = field(default_factory=list)
    lingers: tuple[float, int] | None = None  # Until when, and after which stamp.
    finished: deque[int] = field(default_factory=lambda: deque(maxlen=_MAX_FINISHED))
    revision: int = 0
    told: int = 0

    @property
    def is_live(self) -> bool:
        return bool(self.held or self.wanted or self.waits or self.lingers)


class Following:
    """Its thread lives only while there is something to say. With no coordinator it is silent."""

    def __init__(self, directory: DirectoryClient | None, name: str) -> None:
        self.client_id = uuid.uuid4().hex
        self._directory, self._name = directory, name
        self._changed = threading.Condition()
        self._models: dict[str, _Interest] = {}
        self._revision = 0
        self._interval, self._beat_at = FIRST_FOLLOW_SECONDS, 0.0
        self._running = self._stopped = False

    @contextmanager
    def wanting(self, name: Name) -> Iterator[None]:
        with self._changing(name.model) as interest:
            interest.wanted.append(name)
            interest.lingers = None
        try:
            yield
        finally:
            with self._changing(name.model) as interest:
                interest.wanted.remove(name)

    @contextmanager
    def waiting(self, model: str, after_stamp: int) -> Iterator[None]:
        with self._changing(model) as interest:
            interest.waits.append(after_stamp)
        try:
            yield
        finally:
            with self._changing(model) as interest:
                interest.waits.remove(after_stamp)
                interest.lingers = time.monotonic() + _LINGER_SECONDS, after_stamp

    def hold(self, record: Record, offer: Offer | None) -> str:
        """Returns what to `drop`."""
        token, variant = uuid.uuid4().hex if offer is None else offer.id, record.name.variant
        with self._changing(record.name.model) as interest:
            interest.held.pop(interest.unserved.pop(variant, ""), None)
            interest.held[token] = Held(variant=variant, stamp=record.stamp)
            if offer is None:
                interest.unserved[variant] = token
        return token

    def drop(self, model: str, token: str) -> None:
        with self._changed:
            if model in self._models and token in self._models[model].held:
                with self._changing(model) as interest:
                    del interest.held[token]

    def finish(self, record: Record) -> None:
        with self._changing(record.name.model) as interest:
            if record.stamp and record.stamp not in interest.finished:
                interest.finished.append(record.stamp)

    def tell(self, model: str) -> None:
        """Now, for a process that exits at once has read the version all the same."""
        self._send([model])

    @contextmanager
    def carried(self) -> Iterator[list[Follower]]:
        """Around a holder's heartbeat, which then stands for the next of ours."""
        with self._changed:
            live = [self._describe(m, each) for m, each in self._models.items() if each.is_live]
        yield live
        with self._changed:
            self._beat_at = time.monotonic() + _CARRIED_INTERVALS * self._interval

    @contextmanager
    def told_along(self, model: str) -> Iterator[Follower | None]:
        """Around a call that takes the news along. That may wait, so it counts as told at once."""
        with self._changed:
            interest, news = self._models.get(model, _Interest()), None
            if (told := interest.told) < interest.revision:
                news, interest.told = self._describe(model, interest), interest.revision
        try:
            yield news
        except BaseException:
            with self._changed:
                interest.told = min(interest.told, told)
                self._changed.notify_all()
            raise

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
            for model in [model for model, each in self._models.items() if each.is_live]:
                with self._changing(model) as interest:
                    interest.held, interest.lingers = {}, None
            models = [model for model, each in self._models.items() if each.told]
        self._send([model for model in models if self._is_untold(model)])

    @contextmanager
    def _changing(self, model: str) -> Iterator[_Interest]:
        with self._changed:
            known = self._models.pop(model, None)  # To put it last.
            interest = self._models[model] = known or _Interest()
            yield interest
            interest.revision = self._revision = self._revision + 1
            if len(self._models) > _MAX_IDLE_MODELS:
                idle = (name for name, each in self._models.items() if not each.is_live)
                self._models.pop(next(idle, ""), None)
            self._changed.notify_all()
            if not (self._running or self._stopped) and self._directory is not None:
                threading.Thread(target=self._run, name="weightwire-follow", daemon=True).start()
                self._running = True

    def _is_untold(self, model: str) -> bool:
        return model in self._models and self._models[model].told < self._models[model].revision

    def _run(self) -> None:
        self._beat_at = time.monotonic() + self._interval
        while True:
            time.sleep(_SETTLE_SECONDS)
            with self._changed:
                now, wake_at = time.monotonic(), self._beat_at
                for model, each in list(self._models.items()):
                    if each.lingers and each.lingers[0] <= now:
                        with self._changing(model):
                            each.lingers = None
                    wake_at = min(wake_at, each.lingers[0] if each.lingers else wake_at)
                live = {model for model, each in self._models.items() if each.is_live}
                due = set(filter(self._is_untold, self._models))
                if self._stopped or not (live or due):
                    self._running = False
                    return
                if now >= self._beat_at:
                    due, self._beat_at = due | live, now + self._interval
                if not due:
                    self._changed.wait(wake_at - now)
                    continue
            if not self._send(sorted(due)):
                with self._changed:
                    self._changed.wait_for(
                        lambda: self._stopped, min(self._interval, _RETRY_SECONDS)
                    )
            with self._changed:
                self._beat_at = min(self._beat_at, time.monotonic() + self._interval)

    def _send(self, models: list[str]) -> bool:
        with self._changed:
            known = {model: self._models[model] for model in models if model in self._models}
            followers = [self._describe(model, interest) for model, interest in known.items()]
        if self._directory is None or not followers:
            return True
        try:
            self._interval = self._directory.follow(followers).heartbeat_seconds or _RETRY_SECONDS
        except WeightwireError as error:
            log.debug("Could not report progress: %s", error)
            return False
        with self._changed:
            for follower in followers:
                known[follower.model].told = max(known[follower.model].told, follower.revision)
        return True

    def _describe(self, model: str, interest: _Interest) -> Follower:
        waits = [*interest.waits, *(interest.lingers or ())[1:]]
        latest = {held.variant: held for held in sorted(interest.held.values(), key=_stamp_of)}
        return Follower(
            client_id=self.client_id,
            name=self._name,
            model=model,
            revision=interest.revision,
            held=latest.values(),  # No other counts, and all might not fit in a request.
            wanted=interest.wanted,
            waits_after=int(min(waits)) if waits else None,
            finished=sorted(interest.finished),
        )
