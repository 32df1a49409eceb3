"""What one pull tells of its sources: in its report, in the metrics, or in its error."""

from collections import Counter
from dataclasses import dataclass

from weightwire.errors import NotFound, Unauthorized, Unavailable, WeightwireError
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.protocol.names import show
from weightwire.telemetry import metrics
from weightwire.telemetry.vocabulary import Fallback
from weightwire.transfer.discovery.roster import Roster
from weightwire.transfer.origins.last_resorts import LastResorts
from weightwire.transfer.reading.dialer import Dialer
from weightwire.transfer.reading.feeds import Feeds
from weightwire.transfer.reading.ranks import ranks_awaited, ranks_gone
from weightwire.transfer.results import Report, SourceReport


class Received(Counter[tuple[str, str, str]]):
    """Bytes by address, transport and name. The metric rises with it, piece by piece."""

    def __setitem__(self, source: tuple[str, str, str], nbytes: int) -> None:
        metrics.received_bytes.add(source[1], amount=nbytes - self[source])
        super().__setitem__(source, nbytes)

    @property
    def transports(self) -> set[str]:
        return {transport for _, transport, _ in self}


@dataclass(frozen=True)
class Account:
    roster: Roster
    dialer: Dialer
    feeds: Feeds
    resorts: LastResorts
    received: Received

    def report(self, nbytes: int, stages: dict[str, float]) -> Report:
        sources = tuple(
            SourceReport(address, transport, count, name)
            for (address, transport, name), count in self.received.items()
        )
        resorts, moved, seconds = self.resorts, self.received.total(), sum(stages.values())
        notes = resorts.pinned.notes + resorts.storage.detours + self.roster.notes
        fallbacks = (*notes, *self.dialer.fallbacks, *resorts.failures)
        checked = not self.roster.record.unchecked
        return Report(nbytes, moved, seconds, stages, sources, fallbacks, checked)

    def count_fallbacks(self) -> None:
        """Each kind of thing that the report's `fallbacks` tell of."""
        dialer, used, notes = self.dialer, self.received.transports, self.roster.notes
        unasked = [n for n in notes if n.startswith(("no peer was asked", "no relay was asked"))]
        failures = self.resorts.pinned.notes + self.resorts.failures
        found: dict[Fallback, object] = {
            "to_tcp": dialer.fell_to_tcp and "tcp" in used,
            "to_storage": (dialer.has_failures or unasked) and "storage" in used,
            "source_failed": dialer.has_failures or failures or notes != unasked,
            "no_coordinator": unasked,
            "slow_path": dialer.has_detours or self.resorts.storage.detours,
        }
        for reason, applies in found.items():
            if applies:
                metrics.fallbacks.add(reason)

    def failure(self, name: Name, timeout: float, *, starved: bool) -> WeightwireError:
        """`starved` says that it had sources, which sent nothing."""
        roster, resorts = self.roster, self.resorts
        members = roster.swarm.members
        reasons = self.dialer.account(starved=starved)
        reasons += ranks_gone(roster.record, roster.swarm)
        reasons += map(ranks_awaited, roster.incomplete)
        if roster.newer is not None:
            reasons.insert(0, "it has been published again with other bytes")
        reasons += [f"storage: {why}" for why in resorts.storage.failures]
        reasons += resorts.outsiders.failures
        reasons += [f"the archive: {why}" for why in [resorts.archive.failure] if why]
        if not members.keys().isdisjoint(self.feeds.excluded):
            reasons.append("this process serves it from memory that the pull would overwrite")
        why = "; ".join(reasons) or (
            f"it has had no holder for {timeout:g} s, so publish or load it again"
            if all(map(self.feeds.is_relay, members))
            else "its holders have only part of what is needed"
        )
        if self.dialer.all_want_another_token():
            return Unauthorized(
                f"No holder of {show(name)} shares this token or a grant ({why}): give every "
                "process the same WEIGHTWIRE_TOKEN, or under rules see that all reach the "
                "coordinator"
            )
        if (kind := resorts.storage.refusal) in (Unauthorized, NotFound) and kind is not None:
            return kind("; ".join(reasons))
        return Unavailable(f"No source can supply {show(name)}: {why}")
