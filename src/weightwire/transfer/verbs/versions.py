"""Listing and retiring versions, at the coordinator and in the archive."""

from dataclasses import replace

from weightwire.errors import Unavailable
from weightwire.protocol.coordinator_pb2 import Name, Version
from weightwire.storage.retrier import UNANSWERED_SECONDS, Retrier
from weightwire.transfer.discovery.lookup import (
    VersionLookup,
    may_go_without_coordinator,
    warn_of_archive_alone,
)
from weightwire.transfer.node import Node
from weightwire.transfer.results import VersionInfo, version_info


def list_versions(node: Node, model: str) -> list[VersionInfo]:
    lookup = VersionLookup(node, node.settings.timeout)
    listed = lookup.ask_directory(
        lambda _, patience: node.directory.list(model, patience), watches=False, lists=True
    )
    versions = [version for version in listed or () if not version.record.name.variant]
    commits = [] if node.archive is None else node.archive.versions(model, _retrier_of(node))
    whole = {v.record.name.version: v for v in versions if not v.missing_ranks}
    archived, variants = set[str](), dict[str, set[str]]()
    for commit in commits:
        variants.setdefault(commit.version, set()).add(commit.variant)
        held = whole.get(commit.version, Version()).record
        if not commit.variant and (held.content == commit.content or held.stamp < commit.stamp):
            archived.add(commit.version)
            if held.content != commit.content:
                whole[commit.version] = Version(record=commit.record)

    def with_archive(info: VersionInfo) -> VersionInfo:
        every = tuple(sorted({*info.variants, *variants.get(info.version, ())}))
        return replace(info, holders=info.holders + (info.version in archived), variants=every)

    ordered = sorted(whole.values(), key=lambda version: version.record.stamp)
    incomplete = [version_info(version) for version in versions if version.missing_ranks]
    return [with_archive(version_info(version)) for version in ordered] + incomplete


def retire(node: Node, name: Name) -> None:
    """The archive first, or a reader could bring the version back from there."""
    if node.archive is not None:
        if node.coordinator is not None:
            node.coordinator.require_publish(name.model)
        node.archive.retire(name.model, name.version, _retrier_of(node))
    if not may_go_without_coordinator(node):
        return node.directory.retire(name.model, name.version, node.settings.timeout)
    try:
        if node.coordinator is not None:
            node.coordinator.retire(name.model, name.version, None)
    except Unavailable as error:
        warn_of_archive_alone(node, error)


def _retrier_of(node: Node) -> Retrier:
    return Retrier(node.settings.timeout, node.settings.stall_timeout, UNANSWERED_SECONDS)
