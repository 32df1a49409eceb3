"""The two waits of a training loop: for the next version, and for its readers."""

import time

from weightwire.errors import Unavailable, first_few
from weightwire.protocol.coordinator_pb2 import Claim, TallyReply, TallyRequest
from weightwire.protocol.names import show, show_ranks
from weightwire.telemetry import printable
from weightwire.transfer.node import Node
from weightwire.transfer.ranks import ranks_awaited


def wait_for_version(node: Node, model: str, after: str, timeout: float) -> str:
    stamp, deadline = node.known_stamp(model, after), time.monotonic() + timeout
    # A first look that does not wait, to learn where `after` stands.
    reply = node.directory.next(model, after, stamp, 0, timeout)
    with node.following.waiting(model, reply.after_stamp):
        while not reply.HasField("record"):
            if (left := deadline - time.monotonic()) <= 0:
                later = f" later than {after!r}" if after else ""
                raise Unavailable(
                    f"Nobody published a version of {model!r}{later} within {timeout:g} s"
                    f"{_half_published(node, model)}: check its publisher, or raise `timeout`"
                )
            reply = node.directory.next(model, after, reply.after_stamp, left, left)
    node.remember_stamp(reply.record)
    return reply.record.name.version


def _half_published(node: Node, model: str) -> str:
    stories = [
        f"of {version.record.name.version!r}, {ranks_awaited(version)}"
        for version in node.directory.list(model, 0)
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
