"""Who shares the reading of a remote origin, and which ranges are whose. Pure.

A *head* is a reader that follows nobody, and so reads storage: the first of each layout. The
*helpers* are a few of the version's readers, who read the origin for the heads over their links.

- A range that only one head wants is read by that head, or by any helper that is no head.
- A range that several heads want, or that one cuts slices from, has one helper as its *owner*. All
  who see the same readers choose the same owners. If they see others, a range is only read twice.
"""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from weightwire.layout.columns import Ints
from weightwire.protocol.coordinator_pb2 import Holder

MAX_HELPERS = 8
MIN_SHARED_BYTES = 8 << 20  # Less is read before anybody could help.

_OVERLAP = 1.1  # The ranks of one replica repeat a little, such as their norms.
_GOLDEN = (math.sqrt(5) - 1) / 2


def is_head(member: Holder) -> bool:
    return member.HasField("reading") and not member.reading.sources


def choose_helpers(readers: Iterable[Holder]) -> list[Holder]:
    """The earliest, but one from every host before a second from any."""
    able = [reader for reader in readers if reader.reading.reads_for_others and reader.transports]
    seen: Counter[str] = Counter()
    turns = {}
    for reader in sorted(able, key=lambda reader: tuple(reader.reading.key)):
        turns[reader.id] = seen[reader.network], tuple(reader.reading.key)
        seen[reader.network] += 1
    return sorted(able, key=lambda reader: turns[reader.id])[:MAX_HELPERS]


def heads_overlap(readers: Iterable[Holder], nbytes: int) -> bool:
    """Whether the heads want much more than one copy between them, of a version of this size."""
    return sum(r.nbytes or nbytes for r in readers if is_head(r)) > _OVERLAP * nbytes


def all_have_come(members: Iterable[Holder], nbytes: int) -> bool:
    """Whether their layouts add up to the whole version, as the ranks of a replica do."""
    return sum({m.manifest: m.nbytes or nbytes for m in members}.values()) >= nbytes


def owners_of(lots: Ints, count: int) -> Ints:
    """Even also over every n-th lot, which dealing them round would not be. Layers repeat."""
    owners: Ints = (lots * _GOLDEN % 1 * count).astype(np.int64)
    return owners
