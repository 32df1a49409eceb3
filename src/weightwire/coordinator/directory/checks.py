"""What the coordinator refuses. Every limit is far above what a client sends."""

from collections.abc import Sequence

from weightwire.addresses import is_wildcard, parse_address
from weightwire.errors import InvalidInput
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import (
    MAX_ITEMS,
    MAX_METADATA_BYTES,
    MAX_RANKS,
    check_text,
    decode_metadata,
)

MAX_LISTING_BYTES = 64 << 10
MAX_FOLLOWER_BYTES = 1 << 20
MAX_RECORD_BYTES = 4 << 20
MAX_SOURCES = 64  # Of one reader, and so many feeds from each.
MAX_READER_LEVELS = 64

_MAX_STAMP = 2**62


def check_name(name: pb.Name) -> None:
    check_text("model", name.model)
    check_text("version", name.version)
    check_text("variant", name.variant, may_be_empty=True)


def check_announcement(request: pb.AnnounceRequest) -> None:
    record = request.record
    check_name(record.name)
    check_text("content id", record.content)
    check_text("run", record.run, may_be_empty=True)
    check_text("base version", record.base, may_be_empty=True)
    _check_size("The metadata", len(record.metadata_json.encode()), MAX_METADATA_BYTES)
    decode_metadata(record.metadata_json)  # Or everybody's list of versions would fail on it.
    _check_size("The record", len(record.shares), MAX_RANKS, "ranks")
    _check_size("The record", record.ByteSize(), MAX_RECORD_BYTES)
    if not 0 <= record.stamp < _MAX_STAMP:
        raise InvalidInput("The record's stamp is out of range")
    if request.HasField("holder"):
        check_holder(request.holder, listens=True)
    if request.holder.HasField("reading"):
        raise InvalidInput("One that is still reading cannot be announced as a holder")
    if request.holder.HasField("rank"):
        _check_rank(request.holder.rank)


def check_claims(claims: Sequence[pb.Claim]) -> None:
    _check_size("The request", len(claims), MAX_ITEMS, "holdings")
    for claim in claims:
        check_name(claim.name)
        check_text("holder's id", claim.holder_id, may_be_empty=True)
        if claim.HasField("rank"):
            _check_rank(claim.rank)


def check_followers(followers: Sequence[pb.Follower]) -> None:
    _check_size("The request", len(followers), MAX_ITEMS, "models")
    for follower in followers:
        check_text("model", follower.model)
        check_text("client's id", follower.client_id)
        check_text("client's name", follower.name, may_be_empty=True)
        _check_size("The list of a client's holdings", follower.ByteSize(), MAX_FOLLOWER_BYTES)


def check_holder(holder: pb.Holder, *, listens: bool) -> None:
    check_text("holder's id", holder.id)
    check_text("holder's name", holder.name, may_be_empty=True)
    _check_size("The holder's listing", holder.ByteSize(), MAX_LISTING_BYTES)
    if not 0 <= holder.load <= 1:
        raise InvalidInput("The holder's load is out of range")
    if holder.HasField("reading"):
        _check_reading(holder.reading)
    try:
        if listens and is_wildcard(parse_address(holder.address).host):
            raise ValueError("nobody can dial a wildcard")
    except ValueError as error:
        raise InvalidInput(
            f"The address {holder.address[:80]!r} cannot be advertised ({error}): "
            "correct the holder's `host` setting"
        ) from None


def _check_rank(rank: pb.Rank) -> None:
    check_text("run", rank.run)
    check_text("content id", rank.content)
    if not (0 <= rank.number < rank.world_size <= MAX_RANKS and 0 <= rank.since < _MAX_STAMP):
        raise InvalidInput("The rank, its world size or its stamp is out of range")


def _check_reading(reading: pb.Reading) -> None:
    """Every later reader of the version is seated by these numbers."""
    _check_size("The reader", len(reading.sources), MAX_SOURCES, "sources")
    _check_size("The reader", len(reading.levels), MAX_READER_LEVELS, "levels of topology")
    if not (
        all(abs(number) < _MAX_STAMP for number in (*reading.key[:], reading.revision))
        and all(0 < feeds <= MAX_SOURCES for feeds in reading.sources.values())
    ):
        raise InvalidInput("The reader's key, revision or feeds are out of range")


def _check_size(what: str, size: int, limit: int, unit: str = "bytes") -> None:
    if size > limit:
        raise InvalidInput(f"{what} has {size:,} {unit}: the limit is {limit:,}")
