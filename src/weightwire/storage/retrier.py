"""How long a request to storage keeps trying, and how it is stopped."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, TypeVar

from weightwire.errors import Unavailable
from weightwire.layout.columns import Ints
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.storage.disk.direct import DirectReads

UNANSWERED_SECONDS = 2.0  # Before any byte has come, that is a wrong address and not a hiccup.
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 15.0
_T = TypeVar("_T")

Verb = Literal["read", "write", "delete"]
Receive = Callable[[memoryview], int]
"""Puts some more bytes of a reply there, and counts them. 0 is the reply's end."""


class Transient(Exception):
    """A failure that may pass. The text reads on from the name of what was being read."""

    def __init__(self, message: str, *, answered: bool = True, retry_after: float = 0) -> None:
        super().__init__(message)
        self.answered, self.retry_after = answered, retry_after


def changed(what: str) -> Unavailable:
    return Unavailable(f"{what} changed while it was read: load it again")


class Retrier:
    """Shared by many threads. Each of its times is in seconds, and counts from the last byte.

    `silence` ends one attempt, and doubles with each. `patience` ends them all, and so does
    `unanswered` while nothing answers at all.
    """

    def __init__(self, patience: float, silence: float, unanswered: float | None = None) -> None:
        self.patience, self.silence = patience, min(silence, max(patience, 1.0))
        self.unanswered = patience if unanswered is None else min(unanswered, patience)
        self.obeys_for = 0.0  # A pause that the server asks for is kept this long, if that is more.
        self.direct: DirectReads | None = None  # For local files that are read only once.
        self._cancelled = threading.Event()
        self._interrupts: set[Callable[[], None]] = set()

    def cancel(self) -> None:
        """From any thread: make the reads under way, and all later ones, fail soon."""
        self._cancelled.set()
        for interrupt in self._interrupts.copy():
            interrupt()

    @contextmanager
    def interrupted_by(self, interrupt: Callable[[], None]) -> Iterator[None]:
        self._interrupts.add(interrupt)
        try:
            self.pause(0)
            yield
        finally:
            self._interrupts.discard(interrupt)

    def pause(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise Unavailable("The request was given up")

    def wait_for(self, event: threading.Event) -> None:
        """For work on another thread, which is left behind if this is cancelled."""
        with self.interrupted_by(event.set):
            event.wait()
        self.pause(0)

    def keep_trying(self, what: str, attempt: Callable[[float], _T], verb: Verb = "read") -> _T:
        """Repeat what raises `Transient`, with backoff. It is told how much silence to bear."""
        began, count = time.monotonic(), 0
        while True:
            try:
                return attempt(min(self.silence * 2 ** min(count, 8), max(self.patience, 1.0)))
            except Transient as failure:
                longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(count, 8), _LONGEST_PAUSE_SECONDS)
                waited, count = time.monotonic() - began, count + 1
                left = (self.patience if failure.answered else self.unanswered) - waited
                if failure.retry_after:
                    left = max(left, self.obeys_for - waited)
                if left <= failure.retry_after:
                    cannot = f"{what} cannot be read" if verb == "read" else f"Cannot {verb} {what}"
                    raise Unavailable(
                        f"{cannot}, as {failure} "
                        f"({count} attempt{'' if count == 1 else 's'} in {waited:.1f} s): check "
                        "the network and the endpoint, or raise `timeout`"
                    ) from None
                # The jitter comes on top, or all who were told to wait would return at once.
                self.pause(min(failure.retry_after + random.uniform(longest / 2, longest), left))


@contextmanager
def resuming(
    what: str, request: Callable[[ExitStack, int, float], Receive], start: int, retrier: Retrier
) -> Iterator[Callable[[Ints], None]]:
    """A stream that outlives its connections.

    `request` asks for the rest from a position, bears that much silence, and leaves its clean-up
    on the stack.
    """
    position, room = start, memoryview(b"")
    receive: Receive | None = None

    def advance(silence: float) -> None:
        nonlocal position, room, receive
        try:
            receive = receive or request(reply, position, silence)
            began = time.monotonic()
            if not (count := receive(room)):
                raise Transient("its reply was cut short")
        except Transient:
            receive = None
            reply.close()
            raise
        position, room = position + count, room[count:]
        if time.monotonic() - began >= silence:  # It trickles. Another connection may not.
            receive = None
            reply.close()

    def stream(runs: Ints) -> None:
        nonlocal room
        for address, length in runs.tolist():
            room = ADDRESS_SPACE[address : address + length]
            while room:
                retrier.keep_trying(what, advance)

    with ExitStack() as reply:
        yield stream
