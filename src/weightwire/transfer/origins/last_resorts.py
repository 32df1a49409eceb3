"""All of one pull's sources that are not peers: storage with its helpers, or else outsiders."""

from collections import Counter
from collections.abc import Callable

from weightwire import storage
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.protocol.link import MIN_ATTEMPT_SECONDS
from weightwire.storage.archive.records import Damaged
from weightwire.storage.reading.origin import Origin
from weightwire.telemetry import metrics
from weightwire.transfer.discovery.roster import Roster
from weightwire.transfer.node import Node
from weightwire.transfer.origins.archive_source import ArchiveSearch
from weightwire.transfer.origins.helper_service import HelperService
from weightwire.transfer.origins.helpers import Helpers
from weightwire.transfer.origins.outside import Outside, Outsiders
from weightwire.transfer.origins.storage_source import (
    PinnedOrigin,
    StorageFailed,
    StorageFallback,
    is_in_storage,
)
from weightwire.transfer.reading.source import Source
from weightwire.transfer.serving.relay import Relay
from weightwire.transport.channel import LinkError


class LastResorts:
    """Runs on the pull's own thread."""

    def __init__(
        self,
        node: Node,
        name: Name,
        origin: Origin | Outside | None,
        timeout: float,
        roster: Roster,
        relay: Relay,
        wake: Callable[[], None],
        received: Counter[tuple[str, str, str]],
    ) -> None:
        stored = origin if isinstance(origin, Origin) else None
        self.pinned = PinnedOrigin(name, stored, node.reach(timeout))
        self.storage = StorageFallback(node, self.pinned, timeout)
        self.helpers = Helpers(node, roster, relay, timeout or MIN_ATTEMPT_SECONDS, wake)
        self.outsiders = Outsiders(origin if isinstance(origin, Outside) else None, received)
        self.archive = ArchiveSearch(node, timeout)
        self._node, self._roster, self._relay, self._received = node, roster, relay, received
        self._service: HelperService | None = None

    @property
    def sources(self) -> list[Source]:
        """Those that are open, less the helpers, who only take work off storage."""
        return [*filter(None, [self.storage.source]), *self.outsiders.sources]

    @property
    def failures(self) -> list[str]:
        stored = [f"storage was passed over: {why}" for why in self.storage.failures]
        return self.helpers.fallbacks + stored + self.outsiders.failures

    @property
    def has_given_up(self) -> bool:
        """On part of an outside system, or on an archive that is known to have the version."""
        return self.outsiders.has_given_up or bool(self._roster.archived and self.archive.failure)

    def offer_help(self) -> None:
        """Before joining: read remote storage for other readers, if this one can."""
        node, me, record = self._node, self._roster.me, self._roster.record
        # An owner's ranges are read at its pace, so one that is throttled would hold up the rest.
        can_help = me.transports and not node.settings.max_upload_rate
        if can_help and is_in_storage(record) and storage.is_remote(record.name.model):
            me.reading.reads_for_others = True
            self._service = HelperService(
                node.helper_services, self._relay, record.content, self.pinned, node.cells
            )

    def adopt_archive(self) -> bool:
        """Returns whether its ranks have just become the outsiders."""
        if self.outsiders.catalog is not None:
            return False
        if (archived := self.archive.look(self._roster.record, self._roster.archived)) is not None:
            self.outsiders = Outsiders(archived, self._received)
        return archived is not None

    def drop(self, source: Source, error: LinkError | None) -> None:
        """One of its `sources`, or of its helpers'."""
        if isinstance(error, StorageFailed) and error.kind is Damaged:
            metrics.digest_failures.add(source.transport)
        if source is self.storage.source:
            self.storage.close(error)
        elif source in self.outsiders.sources:
            self.outsiders.drop(source, error)
        else:
            self.helpers.drop(source, error)

    def close(self) -> None:
        self.helpers.close()
        self.storage.close(None)
        self.outsiders.close()

    def leave(self) -> None:
        """Once the pull is over. The origin stays open while it helps others."""
        if self._service is None:
            self.pinned.rest()
        else:
            self._service.leave()
