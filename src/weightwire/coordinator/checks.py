"""What the coordinator refuses to list."""

from weightwire.addresses import is_wildcard, parse_address
from weightwire.errors import InvalidInput
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import MAX_METADATA_BYTES, MAX_RANKS, check_text, checked_name

_MAX_LISTING_BYTES = 64 << 10
_MAX_STAMP = 2**62


def check_announcement(request: pb.AnnounceRequest) -> None:
    record = request.record
    checked_name(record.name.model, record.name.version, record.name.variant)
    check_text("content id", record.content)
    if not 0 <= record.stamp < _MAX_STAMP or len(record.metadata_json) > MAX_METADATA_BYTES:
        raise InvalidInput("The record's stamp or metadata is out of range")
    if request.HasField("holder"):
        check_holder(request.holder, listens=True)
    if request.holder.HasField("rank"):
        check_rank(request.holder.rank)


def check_rank(rank: pb.Rank) -> None:
    check_text("run", rank.run)
    check_text("content id", rank.content)
    if not (0 <= rank.number < rank.world_size <= MAX_RANKS and 0 <= rank.since < _MAX_STAMP):
        raise InvalidInput("The rank, its world size or its stamp is out of range")


def check_holder(holder: pb.Holder, *, listens: bool) -> None:
    check_text("holder's id", holder.id)
    if not 0 <= holder.load <= 1 or holder.ByteSize() > _MAX_LISTING_BYTES:
        raise InvalidInput("The holder's load or the size of its listing is out of range")
    try:
        if listens and is_wildcard(parse_address(holder.address).host):
            raise ValueError("nobody can dial a wildcard")
    except ValueError as error:
        raise InvalidInput(
            f"The address {holder.address[:80]!r} cannot be advertised ({error}): "
            "correct the holder's `host` setting"
        ) from None
