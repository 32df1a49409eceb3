"""The two waits of a training loop: for the next version, and for its readers."""

import time
from contextlib import suppress
from functools import partial

from weightwire.errors import Unavailable, first_few
from weightwire.protocol.coordinator_pb2 import (
    Claim,
    Name,
    NextReply,
    Record,
    TallyReply,
    TallyRequest,
)
from weightwire.protocol.names import show, show_ranks
from weightwire.storage.archive.newest import newest
from weightwire.storage.archive.records import Damaged
from weightwire.storage.archive.versions import Archive
from weightwire.storage.retrier import Retrier
from weightwire.telemetry import printable
from weightwire.transfer.discovery.lookup import VersionLookup
from weightwire.transfer.node import Node
from weightwire.transfer.reading.ranks import ranks_awaited


def wait_for_version(node: Node, model: str, after: str, timeout: float) -> str:
    lookup, stamp = VersionLookup(node, timeout), node.known_stamp(model, after)

    def in_archive(archive: Archive, retrier: Retrier) -> Record | None:
        nonlocal stamp
        commit = newest(archive, model, retrier)  # First, as `after` may be saved meanwhile.
        if commit and after and not stamp:
            with suppress(Damaged):
                earlier = archive.find(Name(model=model, version=after), retrier)
                stamp = earlier.stamp if earlier else 0
        return commit.record if commit else None

    def look(*, watches: bool) -> Record | None:
        nonlocal stamp
        ask = partial(node.directory.next, model, after, stamp)
        reply = lookup.ask_directory(ask, watches=watches, lists=True) or NextReply()
        stamp = stamp or reply.after_stamp
        found = [reply.record] if reply.HasField("record") else []
        if archived := lookup.ask_archive(in_archive):
            found.append(archived)
        later = (each for each in found if each.stamp > max(stamp, reply.floor))
        return max(later, key=lambda each: each.stamp, default=None)

    record = look(watches=False)  # It does not wait, to learn where `after` stands.
    with node.following.waiting(model, stamp):
        while record is None:
            lookup.require_archive()
            if lookup.is_over:
                later = f" later than {after!r}" if after else ""
                raise Unavailable(
                    f"Nobody published a version of {model!r}{later} within {timeout:g} s"
                    f"{_half_published(node, model, lookup)}: check its publisher, or raise "
                    f"`timeout`{lookup.aside}"
                )
            record = look(watches=True)
    node.remember_stamp(record)
    return record.name.version


def _half_published(node: Node, model: str, lookup: VersionLookup) -> str:
    listed = lookup.ask_directory(
        lambda *_: node.directory.list(model, 0), watches=False, lists=True
    )
    stories = [
        f"of {version.record.name.version!r}, {ranks_awaited(version)}"
        for version in listed or ()
        if version.missing_ranks
    ]
    return f" ({first_few(stories, separator='; ')})" if stories else ""


def wait_for_readers(node: Node, claim: Claim, count: int | None, timeout: float) -> None:
    request = TallyRequest(claim=claim, count=count, client_id=node.following.client_id)
    deadline = time.monotonic() + timeout
    while not (reply := node.directory.tally(request, deadline - time.monotonic())).done:
        if reply.retired:
            raise Unavailable(f"Nobody can read {show(claim.name)} any more, for it was retired")
        if time.monotonic() >= deadline:
            raise Unavailable(
                f"After {timeout:g} s, {show(claim.name)} {_explain(reply, count)}: check those "
                "processes, or raise `timeout`"
            )


def _explain(reply: TallyReply, count: int | None) -> str:
    if reply.missing_ranks:
        return f"is not complete, as it lacks {show_ranks(reply.missing_ranks)}"
    tally = f"has been read by {reply.finished}" + ("" if count is None else f" of {count}")
    awaited = f", and not by {printable(first_few(reply.awaited))}" if reply.awaited else ""
    return f"{tally} clients{awaited}"
