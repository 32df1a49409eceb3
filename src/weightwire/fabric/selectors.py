"""Selectors: what a reader dislikes about each source that it could use. The lowest cost wins.

Costs are in levels of topology: 1 is as bad as being one level further away.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from weightwire.layout.columns import Ints
from weightwire.protocol.coordinator_pb2 import Holder

Floats = NDArray[np.float64]

_LOAD_WEIGHT = 2.5  # From a load of 0.6, an idle source one level further takes every feed.
_UNKNOWN_LOAD = 0.2  # Worse than idle, yet not bad enough to send a reader a level further.
_USE_WEIGHT = 0.4
_TIE_BREAK = 1e-3
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # Odd, with mixed bits.


class Prospects(NamedTuple):
    """One reader's possible sources, as columns."""

    reader: Holder
    ids: Ints  # Hashed, and so are:
    names: Ints
    distance: Ints
    load: Floats
    use: Floats  # The share of the source's link that readers already take.

    @property
    def luck(self) -> Floats:
        """New with every pull, because ids are."""
        return _uniform(self.reader.id, self.ids)

    @property
    def affinity(self) -> Floats:
        """The same for as long as both keep their names, whoever else comes or goes."""
        return _uniform(self.reader.name, self.names)


def load_of(source: Holder) -> float:
    if source.HasField("reading"):
        return 0  # Its NIC is full of what it receives, which leaves the other direction free.
    return source.load if source.HasField("load") else _UNKNOWN_LOAD


def _balanced(p: Prospects) -> Floats:
    return p.distance + _LOAD_WEIGHT * p.load + _USE_WEIGHT * p.use + _TIE_BREAK * p.luck


_SELECTORS: dict[str, Callable[[Prospects], Floats]] = {
    "balanced": _balanced,
    "random": lambda p: p.luck,
    "rendezvous_hash": lambda p: p.affinity,
    "load_aware": lambda p: p.load + p.affinity / 2,
    "topology_aware": lambda p: 4 * p.distance + p.affinity / 2,
}


def selector_named(name: str) -> Callable[[Prospects], Floats]:
    """A coordinator that is older than a reader may not know its selector."""
    return _SELECTORS.get(name, _balanced)


def _uniform(ours: str, theirs: Ints) -> Floats:
    seed = np.uint64(xxhash.xxh3_64_intdigest(ours.encode()))
    mixed = (theirs.view(np.uint64) ^ seed) * _MIXERS[0]
    mixed = (mixed ^ mixed >> np.uint64(32)) * _MIXERS[1]
    uniform: Floats = mixed * 2.0**-64
    return uniform
