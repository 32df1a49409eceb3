"""Opening holders, all at once, and remembering what went wrong with each.

A *way* is one holder over one transport. Each attempt has a thread of its own, which touches no
tensor, so one that hangs is simply left behind. Everything else here runs on the pull's thread.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field

from weightwire.errors import detached
from weightwire.fabric.machine import machine_id, may_use_rdma, network_id, why_no_rdma
from weightwire.fabric.transport_choice import rank_transports, why_unreachable
from weightwire.layout.manifest import Manifest
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.protocol.peer_pb2 import Refusal
from weightwire.settings import Settings
from weightwire.telemetry import printable
from weightwire.transfer.node import Node
from weightwire.transfer.reading.handshake import Refused, is_about_token
from weightwire.transfer.reading.peer_source import PeerSource
from weightwire.transfer.reading.source import Garbled, Stuck
from weightwire.transfer.serving.relay import Relay
from weightwire.transport.channel import LinkError
from weightwire.transport.tls import Distrusted

log = logging.getLogger(__name__)

_MAX_DOUBLINGS = 4
_MAX_NAMED = 64
_MAX_GARBLED = 3  # One flipped bit should not end a long pull, and a bad link soon should.
_HEDGE_SECONDS = 1.0  # After this much silence others are dialled too, though the attempt goes on.


@dataclass
class _Attempt:
    source: PeerSource
    began: float
    seconds: float
    outcome: list[BaseException | None] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)
    abandoned: bool = False

    @property
    def hedge_at(self) -> float:
        return self.began + min(_HEDGE_SECONDS, self.seconds / 4)


@dataclass
class _History:
    holder: Holder
    untried: list[str]
    retriable: list[str] = field(default_factory=list)
    errors: dict[str, LinkError] = field(default_factory=dict)  # By transport, the latest last.
    detours: dict[str, None] = field(default_factory=dict)
    attempts: int = 0
    garbled: int = 0
    retry_at: float = 0.0
    answered: bool = False
    lacks_rdma: bool = False

    @property
    def who(self) -> str:
        where = f" at {self.holder.address}" if self.holder.address else ""
        rank = f" (rank {self.holder.rank.number})" if self.holder.HasField("rank") else ""
        return printable(self.holder.name + rank + where)


class Dialer:
    def __init__(
        self,
        node: Node,
        relay: Relay,
        timeout: float,
        wake: Callable[[], None],
        kind: type[PeerSource] = PeerSource,
        only: Collection[str] | None = None,
    ) -> None:
        """Of the transports, it uses `only` these, or else `tcp`."""
        self._kind, self._only = kind, only
        self.on_device = False
        self.catalog: Manifest | None = None  # From the first to answer.
        self.open: dict[str, PeerSource] = {}
        self._node, self._relay, self._timeout, self._wake = node, relay, timeout, wake
        self._slower: dict[str, str] = {}  # What is yet to be warned of, and one whom it concerns.
        self._attempts: dict[str, _Attempt] = {}
        self._histories: dict[str, _History] = {}

    @property
    def dialling(self) -> int:
        return len(self._attempts)

    @property
    def fallbacks(self) -> list[str]:
        histories = self._histories.values()
        return [
            f"{history.who} over {transport} was passed over: {error}"
            for history in histories
            for transport, error in history.errors.items()
        ] + [f"{history.who}: {detour}" for history in histories for detour in history.detours]

    @property
    def has_failures(self) -> bool:
        """Whether any holder was given up, in all its ways."""
        return any(history.errors and not history.answered for history in self._histories.values())

    @property
    def has_detours(self) -> bool:
        return any(history.detours for history in self._histories.values())

    @property
    def fell_to_tcp(self) -> bool:
        """Whether any holder answered only after a better way had failed or been ruled out."""
        return any(
            history.lacks_rdma or history.errors.keys() - {"tcp"}
            for history in self._histories.values()
            if history.answered
        )

    def dial(self, holder: Holder, content: str, seconds: float) -> None:
        """Start the holder's next way, unless it is open, being dialled or backing off."""
        if (history := self._histories.get(holder.id)) is None:
            settings = self._node.settings
            transports = rank_transports(
                settings.transport,
                same_machine=holder.machine == machine_id(),
                rdma=may_use_rdma(settings),
                on_device=self.on_device,
            )
            if self._only is not None:
                transports = [name for name in transports if name in self._only] or ["tcp"]
            history = self._histories[holder.id] = _History(holder, transports)
            is_automatic = self._only is None and settings.transport == "auto"
            if is_automatic and transports == ["tcp"] and (cause := why_no_rdma(settings)):
                history.detours[f"RDMA is not used, as {cause}"] = None
                history.lacks_rdma = True
        history.holder, now = holder, time.monotonic()
        while holder.id not in self.open and holder.id not in self._attempts:
            ways = history.untried or (history.retriable if now >= history.retry_at else [])
            if not ways:
                return
            transport = self._node.transports[ways[0]]
            if why := transport.why_unusable() or why_unreachable(holder, ways[0], network_id()):
                self._note(history, ways[0], LinkError(why, lasting=True))
                continue
            history.attempts += 1
            model, key = self._relay.model, self._relay.key
            source = self._kind(self._node, holder, transport, model, content, self._timeout, key)
            source.detours = history.detours
            attempt = self._attempts[holder.id] = _Attempt(source, now, seconds)
            threading.Thread(
                target=self._attempt,
                args=(attempt, bool(history.untried)),
                name="weightwire-dial",
                daemon=True,
            ).start()

    def collect(self) -> None:
        """Take in the attempts that have ended, and end those that are out of time."""
        now = time.monotonic()
        for holder_id, attempt in list(self._attempts.items()):
            source, history = attempt.source, self._histories[holder_id]
            if attempt.outcome:
                del self._attempts[holder_id]
                if (error := attempt.outcome.pop()) is None:
                    self.open[holder_id], history.answered = source, True
                    if source.transport == "tcp" and (cause := history.errors.get("nixl")):
                        self._slower.setdefault(f"over TCP and not RDMA, as {cause}", history.who)
                elif isinstance(error, LinkError):
                    self._note(history, source.transport, error)
                else:
                    raise error
            elif not source.answered and now >= attempt.began + attempt.seconds:
                self.drop(holder_id, LinkError(f"it gave no answer in {attempt.seconds:.3g} s"))

    def drop(self, holder_id: str, error: LinkError | None) -> None:
        """Close a source that nothing reads from, or abandon an attempt. An error is its fault."""
        if (attempt := self._attempts.pop(holder_id, None)) is not None:
            source = attempt.source
            with attempt.lock:
                attempt.abandoned = True
                source.close() if attempt.outcome else source.abort()
        else:
            source = self.open.pop(holder_id)
            source.close()
        if error is not None:
            self._note(self._histories[holder_id], source.transport, error)

    def close(self) -> None:
        for holder_id in [*self._attempts, *self.open]:
            self.drop(holder_id, None)
        for history in self._histories.values():
            self._slower |= {f"slowly: {detour}": history.who for detour in history.detours}
        while self._slower:
            how, who = self._slower.popitem()
            if self._node.is_news(how):
                log.warning("Reading from %s %s.", who, how)

    def start_afresh(self) -> None:
        """What a holder said of one record says nothing of another."""
        self.close()
        self._histories.clear()
        self.catalog = None

    def give_up(self) -> None:
        """Time is up for the attempts under way."""
        for holder_id, attempt in list(self._attempts.items()):
            waited = time.monotonic() - attempt.began
            self.drop(holder_id, LinkError(f"it had not opened after {waited:.3g} s"))

    def condemn(self, holder_id: str, error: Stuck) -> None:
        """Hold a fault against a holder. If it is open, whoever reads from it still closes it."""
        if holder_id in self._attempts:
            self.drop(holder_id, error)
        elif (source := self.open.get(holder_id)) is not None:
            self._note(self._histories[holder_id], source.transport, error)

    def condemned(self) -> set[str]:
        """Those that are still open, though they have failed."""
        return {holder_id for holder_id in self.open if not self._histories[holder_id].answered}

    def shunned(self) -> set[str]:
        """Those that have failed in every way and not answered since, or are slow to answer."""
        now = time.monotonic()
        late = (i for i, a in self._attempts.items() if now >= a.hedge_at and not a.source.answered)
        return {*late, *(i for i, h in self._histories.items() if not h.untried and not h.answered)}

    def in_hand(self) -> set[str]:
        return {*self.open, *self._attempts}

    def on_first_attempt(self) -> bool:
        return any(self._histories[holder_id].untried for holder_id in self._attempts)

    def first_attempts(self) -> list[tuple[Holder, bool]]:
        """Those under way, and whether each is late."""
        now, histories = time.monotonic(), self._histories
        return [
            (histories[holder_id].holder, now >= attempt.hedge_at and not attempt.source.answered)
            for holder_id, attempt in self._attempts.items()
            if histories[holder_id].untried
        ]

    def retriable(self) -> list[str]:
        return [i for i, history in self._histories.items() if history.retriable]

    def next_event(self) -> float:
        """When the next attempt is late, is out of time, or may start."""
        now = time.monotonic()
        moments = [history.retry_at for history in self._histories.values()]
        for attempt in self._attempts.values():
            moments += [attempt.hedge_at, attempt.began + attempt.seconds]
        return min((moment for moment in moments if moment > now), default=float("inf"))

    def refused_for_good(self) -> bool:
        """Whether somebody who still holds the version was tried, and nobody answered."""
        histories = self._histories.values()
        return not any(h.answered for h in histories) and any(not _is_gone(h) for h in histories)

    def all_want_another_token(self) -> bool:
        histories = self._histories.values()
        return bool(histories) and all(
            any(map(is_about_token, history.errors.values())) for history in histories
        )

    def account(self, *, starved: bool) -> list[str]:
        """How many answered, and what became of the others. If `starved`, answers did not help."""
        stories = []
        for history in self._histories.values():
            if history.errors and (starved or not history.answered):
                transport, error = next(reversed(history.errors.items()))
                attempts = f"{history.attempts} attempt{'' if history.attempts == 1 else 's'}"
                stories.append(f"{history.who} ({attempts}, last over {transport}): {error}")
        histories = self._histories.values()
        answered = sum(h.answered and not (starved and h.errors) for h in histories)
        shortfall = "sent nothing" if starved else "hold only part of what is needed"
        if not (asked := answered + len(stories)):
            return []
        if len(stories) > _MAX_NAMED:
            stories[_MAX_NAMED:] = [f"and {len(stories) - _MAX_NAMED:,} more"]
        tally = f"{answered} of {asked} sources answered"
        return [f"{tally}, and they {shortfall}" if answered else tally, *stories]

    def _attempt(self, attempt: _Attempt, is_first: bool) -> None:
        def on_catalog(catalog: Manifest) -> None:
            with attempt.lock:
                if self.catalog is None and not attempt.abandoned:
                    self.catalog = catalog
            self._wake()

        outcome = None
        try:
            with self._relay.receiving() if is_first else nullcontext():
                attempt.source.open(attempt.seconds, on_catalog)
        except BaseException as error:  # noqa: BLE001  `collect` raises what is no `LinkError`.
            outcome = error
        with attempt.lock:
            if outcome is not None or attempt.abandoned:
                attempt.source.close()
            attempt.outcome.append(outcome)
        self._wake()

    def _note(self, history: _History, transport: str, error: LinkError) -> None:
        history.answered = False
        history.errors.pop(transport, None)
        history.errors[transport] = detached(error)
        history.untried = [way for way in history.untried if way != transport]
        history.retriable = [way for way in history.retriable if way != transport]
        history.garbled += isinstance(error, Garbled)
        if not error.lasting and history.garbled < _MAX_GARBLED:
            history.retriable.append(transport)
        if isinstance(error, Stuck):
            history.untried, history.retriable = [], history.retriable + history.untried
        if _is_gone(history):
            history.untried, history.retriable = [], []
        history.retry_at = time.monotonic() + pause_after(history.attempts, self._node.settings)
        if isinstance(error, Distrusted) and self._node.is_news(str(error)):
            log.warning("Not reading from %s, as %s.", history.who, error)
        log.debug("%s over %s failed: %s", history.who, transport, error)


def pause_after(attempts: int, settings: Settings) -> float:
    doublings = min(max(attempts - 1, 0), _MAX_DOUBLINGS)
    return settings.dial_backoff * (1 << doublings) * random.uniform(0.75, 1)


def _is_gone(history: _History) -> bool:
    return any(
        isinstance(error, Refused) and error.reason in (Refusal.NOT_HELD, Refusal.CHANGED)
        for error in history.errors.values()
    )
