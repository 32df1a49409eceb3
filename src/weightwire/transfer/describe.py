"""Describing a version. Its list of tensors comes from a source, never from the coordinator."""

from dataclasses import replace

from weightwire.errors import Conflict
from weightwire.protocol.coordinator_pb2 import AnnounceReply, Name
from weightwire.protocol.names import show
from weightwire.storage.origin import Origin
from weightwire.telemetry import Stopwatch
from weightwire.transfer.node import Node
from weightwire.transfer.results import VersionInfo, version_info
from weightwire.transfer.sources import Sources


def describe(node: Node, name: Name, origin: Origin | None, timeout: float) -> VersionInfo:
    """With an `origin`, also list the checkpoint, so that other clients can pull it by name."""
    with Sources(node, name, origin, timeout, Stopwatch("discovery")) as sources:
        catalog = sources.description()
    version = sources.roster.version
    if origin is not None and sources.roster.reached:
        version.record.nbytes = catalog.nbytes
        if node.directory.announce(version.record, None, timeout).outcome == AnnounceReply.TAKEN:
            raise Conflict(f"Other bytes are held as {show(name)}: retire it, and resolve again")
    version.variants[:] = version.variants or [name.variant]
    info = version_info(version, catalog)
    return replace(info, holders=info.holders + (sources.roster.archived is not None))
