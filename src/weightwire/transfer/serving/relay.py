"""A pull under way, as those who read from it see it. It gives out only what it has verified."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from weightwire.fabric.bypass import COMPLETE
from weightwire.layout.columns import Bools, Ints
from weightwire.protocol.peer_pb2 import Mark, Progress


class Relay:
    def __init__(self, model: str) -> None:
        self.id, self.model = uuid.uuid4().hex, model
        self.verified_bytes = self.front_bytes = 0
        self.key: tuple[int, ...] = ()  # Its place in the order of readers, once it has one.
        self.upstream: list[Mark] = []
        self.followed = False  # Whether anybody has come to read from it.
        self.drained = False
        self.settled = threading.Event()  # Set once it has an offer, or never will.
        self.accepted = threading.Event()  # Set once nothing is left that it could refuse.
        self._at_a_loss = False
        self._verified: Bools = np.zeros(0, dtype=bool)
        self._receiving: set[object] = set()
        self._lock = threading.Lock()
        self._waiting: dict[threading.Lock, Ints | slice] = {}

    @property
    def complete(self) -> bool:
        return self.front_bytes == COMPLETE

    def may_feed(self, key: Sequence[int]) -> bool:
        """Its listing may say otherwise: a Join that was repeated can have been given two keys."""
        return self.complete or not key or self.key < tuple(key)

    def watch(self, verified: Bools) -> None:
        """The pull sets a block's digest, then its flag here, then calls `advance`."""
        self._verified = verified

    def advance(self, verified_bytes: int, front_bytes: int) -> None:
        """Wakes only those who can now go on, for this runs once for every piece."""
        with self._lock:
            self.verified_bytes, self.front_bytes = verified_bytes, front_bytes
            for bell, blocks in list(self._waiting.items()):
                if self._verified[blocks].all():
                    del self._waiting[bell]
                    bell.release()

    def wait_for(self, blocks: Ints | slice, timeout: float) -> bool:
        with self._lock:
            if self._verified[blocks].all():
                return True
            bell = threading.Lock()
            bell.acquire()
            self._waiting[bell] = blocks
        if bell.acquire(timeout=timeout):
            return True
        with self._lock:
            return self._waiting.pop(bell, None) is None

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Around a wait for a source, which has a deadline of its own."""
        self._receiving.add(token := object())
        try:
            yield
        finally:
            self._receiving.remove(token)

    @contextmanager
    def at_a_loss(self) -> Iterator[None]:
        """Around a wait for more sources. Before it is accepted, all else that it does is brief."""
        self._at_a_loss = True
        try:
            yield
        finally:
            self._at_a_loss = False

    def progress(self) -> Progress:
        own = Mark(holder_id=self.id, front_bytes=self.front_bytes)
        planning = not (self.accepted.is_set() or self._at_a_loss)
        return Progress(line=[own, *self.upstream], receiving=planning or bool(self._receiving))
