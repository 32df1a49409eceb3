"""Bugs to plant in the fleet's processes, each of which one check of the soak must catch."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.reliability.soak.growth import DESCRIPTORS, MEMORY, THREADS
from tests.reliability.soak.history import CRASH, FAILED, LATE, WRONG_BYTE
from weightwire import Unavailable
from weightwire.memory.landing import Landing
from weightwire.transfer.discovery.lookup import VersionLookup
from weightwire.transfer.discovery.roster import Roster
from weightwire.transfer.reading.sources import Sources
from weightwire.transfer.serving.session import Session

_kept = []


class Bug(NamedTuple):
    check: str
    faults: list[str]  # Only those that bring it out, to be quick.
    owner: type
    method: str
    replace: Callable  # Takes the real method, and then its arguments.

    def plant(self):
        real = getattr(self.owner, self.method)
        wrap = property if isinstance(real, property) else lambda method: method
        setattr(self.owner, self.method, wrap(lambda *a, **k: self.replace(real, *a, **k)))


class _AgreesWithAll(np.ndarray):
    def __ne__(self, other):
        return np.zeros(len(self), bool)


def _skip_check(finish, landing):
    return finish(landing).view(_AgreesWithAll)


def _give_up(drop, sources, source, error):
    drop(sources, source, error)
    if error is not None:
        raise Unavailable(f"{source.name} failed: {error}")


def _trip(drop, sources, source, error):
    drop(sources, source, error)
    if error is not None:
        raise KeyError(source.id)


def _leaking(make):
    def leave(real, *arguments, **options):
        _kept.append(make())
        return real(*arguments, **options)

    return Roster, "leave", leave


def _idle_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()


_FLIPS, _KILLS = ["flip a bit of tensors on the wire"], ["kill a reader"]
_SPOILS, _RESETS = ["spoil a holder's memory"], ["reset a client's connections"]
BUGS = {
    "A reader ignores digests": Bug(WRONG_BYTE, _FLIPS, Landing, "finish", _skip_check),
    "A holder cuts slices from blocks that have changed": Bug(
        WRONG_BYTE, _SPOILS, Session, "_require_same", lambda *_: None
    ),
    "The wait for a version has no end": Bug(
        LATE, _KILLS, VersionLookup, "is_over", lambda *_: False
    ),
    "A reader gives up with its first source": Bug(FAILED, _RESETS, Sources, "drop", _give_up),
    "A lost source raises KeyError": Bug(CRASH, _RESETS, Sources, "drop", _trip),
    "Each pull keeps 4 MiB": Bug(MEMORY, _KILLS, *_leaking(lambda: b"x" * (4 << 20))),
    "Each pull keeps a descriptor": Bug(DESCRIPTORS, _KILLS, *_leaking(lambda: os.dup(2))),
    "Each pull keeps a thread": Bug(THREADS, _KILLS, *_leaking(_idle_thread)),
}
