"""Which members of a large swarm one reader is told of. Pure.

It needs its sources and those above them, whom it inherits or may try. With no source, or once it
has lost one, it needs others to choose from, and a head of storage needs helpers. One that runs
out of sources all the same asks for every holder.
"""

from collections.abc import Iterator
from itertools import islice

from weightwire.fabric.storage_sharing import choose_helpers, is_head
from weightwire.fabric.swarm import Swarm
from weightwire.protocol.coordinator_pb2 import Holder

FEW_MEMBERS = 64  # Up to this many, everybody is told of all.

_PER_KIND = 8
_HOPS = 4  # A relay tells of three sources above it.
_LEAST_ABOVE, _MOST_ABOVE = 12, 128
_MOST_HEADS = 128


def some_holders(swarm: Swarm) -> list[Holder]:
    """Before it joins, any will do: for the list of tensors, or for a pull too small to join."""
    return swarm.take_turns(_PER_KIND)


def members_for(
    swarm: Swarm, reader: Holder, *, wants_choice: bool, of_storage: bool
) -> list[Holder]:
    if len(swarm.members) <= FEW_MEMBERS:
        chosen = list(swarm.members.values())
    else:
        chosen = list(islice(_above(swarm, reader), _MOST_ABOVE))
        if wants_choice or not chosen:
            chosen += swarm.shortlist(reader, _PER_KIND)
        if of_storage and is_head(reader):
            chosen += _at_storage(swarm)
    return list({member.id: member for member in chosen if member.id != reader.id}.values())


def _above(swarm: Swarm, reader: Holder) -> Iterator[Holder]:
    """Nearest first."""
    seen, queue = {reader.id}, [(reader, 0)]
    for member, hops in queue:
        if hops >= _HOPS and len(queue) > _LEAST_ABOVE:
            return
        for name in sorted(member.reading.sources):
            if name not in seen and (source := swarm.members.get(name)) is not None:
                seen.add(name)
                queue.append((source, hops + 1))
                yield source


def _at_storage(swarm: Swarm) -> list[Holder]:
    """The helpers, the heads and one reader of each layout: all that `storage_sharing` needs."""
    readers = list(swarm.readers())
    layouts = {reader.manifest: reader for reader in reversed(readers)}
    heads = islice(filter(is_head, readers), _MOST_HEADS)
    return [*choose_helpers(readers), *heads, *layouts.values()]
