"""Describing a version. Its list of tensors comes from a source, never from the coordinator."""

import logging
from dataclasses import replace

from weightwire.errors import Conflict, Unauthorized
from weightwire.protocol.coordinator_pb2 import AnnounceReply, Name, Record
from weightwire.protocol.names import show
from weightwire.storage.reading.origin import Origin
from weightwire.telemetry import Stopwatch
from weightwire.transfer.node import Node
from weightwire.transfer.reading.sources import Sources
from weightwire.transfer.results import VersionInfo, version_info

log = logging.getLogger(__name__)


def describe(node: Node, name: Name, origin: Origin | None, timeout: float) -> VersionInfo:
    """With an `origin`, also list the checkpoint, so that other clients can pull it by name."""
    with Sources(node, name, origin, timeout, Stopwatch("discovery")) as sources:
        catalog = sources.description()
    version = sources.roster.version
    if origin is not None and sources.roster.reached:
        version.record.nbytes = catalog.nbytes
        _list(node, version.record, timeout)
    version.variants[:] = version.variants or [name.variant]
    info = version_info(version, catalog)
    return replace(info, holders=info.holders + (sources.roster.archived is not None))


def _list(node: Node, record: Record, timeout: float) -> None:
    try:
        outcome = node.directory.announce(record, None, timeout).outcome
    except Unauthorized as error:
        return log.warning("%s. Others cannot pull this checkpoint by name.", error)
    if outcome == AnnounceReply.TAKEN:
        raise Conflict(f"Other bytes are held as {show(record.name)}: retire it, and resolve again")
