"""Selectors: what a reader dislikes about each source that it could use. The lowest cost wins.

Costs are in levels of topology: 1 is as bad as being one level further away.
"""

from collections.abc import Callable
from typing import NamedTuple

import xxhash

from weightwire.protocol.coordinator_pb2 import Holder

_LOAD_WEIGHT = 2.5  # From a load of 0.6, an idle source one level further takes every feed.
_UNKNOWN_LOAD = 0.2  # Worse than idle, yet not bad enough to send a reader a level further.
_USE_WEIGHT = 0.4
_TIE_BREAK = 1e-3


class Prospect(NamedTuple):
    reader: Holder
    source: Holder
    distance: int
    use: float  # The share of the source's link that readers already take.
    takes_over: bool  # The reader would relay to those whom the source feeds now.

    @property
    def load(self) -> float:
        if self.takes_over:
            return 0  # The source would send no more than it does.
        if self.source.HasField("reading"):
            return 0  # Its NIC is full of what it receives, which leaves the other direction free.
        return self.source.load if self.source.HasField("load") else _UNKNOWN_LOAD

    @property
    def luck(self) -> float:
        """New with every pull, because ids are."""
        return _uniform(self.reader.id, self.source.id)

    @property
    def affinity(self) -> float:
        """The same for as long as both keep their names, whoever else comes or goes."""
        return _uniform(self.reader.name, self.source.name)


def _balanced(p: Prospect) -> float:
    return p.distance + _LOAD_WEIGHT * p.load + _USE_WEIGHT * p.use + _TIE_BREAK * p.luck


_SELECTORS: dict[str, Callable[[Prospect], float]] = {
    "balanced": _balanced,
    "random": lambda p: p.luck,
    "rendezvous_hash": lambda p: p.affinity,
    "load_aware": lambda p: p.load + p.affinity / 2,
    "topology_aware": lambda p: 4 * p.distance + p.affinity / 2,
}


def selector_named(name: str) -> Callable[[Prospect], float]:
    """A coordinator that is older than a reader may not know its selector."""
    return _SELECTORS.get(name, _balanced)


def _uniform(*parts: str) -> float:
    return xxhash.xxh3_64_intdigest("\0".join(parts).encode()) / 2**64
