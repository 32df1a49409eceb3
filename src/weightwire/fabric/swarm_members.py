"""What the listing of one member of a swarm says about it. Pure."""

from collections.abc import Hashable

from weightwire.addresses import is_private_to_host
from weightwire.fabric.topology import distance
from weightwire.protocol.coordinator_pb2 import Holder

_JUST_BEGUN = 1 / 8  # A reader that steps in starts from nothing, and the other must wait for it.
_ANYWHERE, NOWHERE = 1 << 16, -1
_EARLIEST = -(2**63)


def is_complete(member: Holder) -> bool:
    return not member.HasField("reading")


def just_begun(reader: Holder) -> bool:
    return reader.reading.verified_bytes <= _JUST_BEGUN * reader.nbytes


def distance_to(reader: Holder, source: Holder) -> int:
    levels = reader.reading.levels[:]  # Much quicker than iterating.
    return distance(reader.place, source.place, levels, source.machine == reader.machine)


def yields_within(reader: Holder, source: Holder) -> int:
    """A newcomer that is nearer to its source than this may use that in spite of it."""
    if not reader.transports:  # It would be the end of the chain.
        return _ANYWHERE if just_begun(reader) else NOWHERE
    return distance_to(reader, source)


def traits_of(member: Holder) -> object:
    """A reader is put again at every heartbeat, mostly with no news but its progress."""
    if is_complete(member):
        return None
    rest = Holder()
    rest.CopyFrom(member)
    rest.reading.verified_bytes, rest.reading.revision = int(just_begun(member)), 0
    return rest.SerializeToString(deterministic=True)


def kind_of(member: Holder) -> Hashable:
    """All that decides whom it can supply, but for its key."""
    is_local = not member.address or is_private_to_host(member.address)
    reach = member.network if is_local else None
    if member.HasField("rank"):
        return "rank", reach, member.rank.content, member.manifest
    if is_complete(member):
        return "holder", reach, member.has_delta, member.whole or member.manifest
    serves = bool(member.transports and member.reading.key)
    return "reader", reach, member.has_delta, member.manifest, serves


def sample_of(member: Holder) -> Holder:
    sample = Holder()
    sample.CopyFrom(member)
    sample.id = ""
    if member.reading.key:
        sample.reading.key[:] = [_EARLIEST]
    return sample
