"""Who in this process is using which memory, across all its clients.

It is global because memory is: a pull must stop every offer that serves the bytes that it is about
to write, whichever client made it.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from weightwire.errors import Conflict
from weightwire.memory.base import Memory
from weightwire.transfer.serving.offer import Offer

_Release = Callable[[Sequence[Offer], float], None]

_lock = threading.Lock()
_served: dict[Offer, _Release] = {}
_being_filled: set[Memory] = set()


def add(offer: Offer, release: _Release) -> None:
    _served[offer] = release


def remove(offer: Offer) -> None:
    _served.pop(offer, None)


def offers_over(memory: Memory) -> list[Offer]:
    return [offer for offer in _served.copy() if offer.memory.overlaps(memory)]


def release_offers_over(memory: Memory, timeout: float) -> None:
    _release(offers_over(memory), timeout)


def release_offers_of_files(replaced: set[Path], same: set[Path], timeout: float) -> None:
    """Those with any file that is about to be `replaced`, or with just the `same` files."""
    served = {offer: _files_of(offer) for offer in _served.copy()}
    _release(
        [o for o, files in served.items() if files and (files == same or files & replaced)], timeout
    )


def _files_of(offer: Offer) -> set[Path]:
    return {owner.path for owner in offer.memory.owners} if offer.memory.is_mapped else set()


def _release(offers: list[Offer], timeout: float) -> None:
    for offer in offers:
        if release := _served.get(offer):
            release([offer], timeout)


@contextmanager
def filling(memory: Memory) -> Iterator[None]:
    """Two pulls into one tensor would each verify its own bytes, and leave a mixture."""
    with _lock:
        if any(memory.overlaps(other) for other in _being_filled.copy()):
            raise Conflict("Another pull is writing to this destination: wait for it to return")
        _being_filled.add(memory)
    try:
        yield
    finally:
        _being_filled.discard(memory)


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _served.clear()
    _being_filled.clear()


os.register_at_fork(after_in_child=_forget_in_child)
