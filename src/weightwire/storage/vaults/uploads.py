"""Streaming one object into a bucket, a few parts at a time."""

import queue
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack

from weightwire.errors import Unavailable
from weightwire.storage.objects.bucket import Bucket, started
from weightwire.storage.objects.refusals import Refused, explain
from weightwire.storage.retrier import Retrier, Transient

_LEAST_PART_BYTES = 8 << 20
_LARGEST_PART_BYTES = 4000 << 20  # Azure's limit, which is the lowest.
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT = 8
_ABORT_SECONDS = 2.0


def part_bytes(most: int) -> int:
    mebibytes = -(-most // (_MAX_PARTS << 20))
    return min(max(mebibytes << 20, _LEAST_PART_BYTES), _LARGEST_PART_BYTES)


def upload(
    bucket: Bucket, key: str, pieces: Iterable[memoryview], most: int, retrier: Retrier
) -> None:
    """`pieces` is run on this thread, and what it raises passes through."""
    what, size = repr(bucket.root + key), part_bytes(most)
    parts = _parts(pieces, size)
    ready = deque([next(parts)])
    if second := next(parts, None):
        ready.append(second)
        del second
        _upload_parts(bucket, key, ready, parts, retrier)
        return

    def attempt(silence: float) -> None:
        data = ready[0]
        bucket.once(lambda s: s.put(key, data, use_multipart=False), retrier, silence, len(data))

    bucket.keep_trying(what, attempt, retrier, "write")


def _upload_parts(
    bucket: Bucket, key: str, ready: deque[bytearray], rest: Iterator[bytearray], retrier: Retrier
) -> None:
    """obstore offers no call for one part, so it is obstore that repeats those, and aborts."""
    what, size = repr(bucket.root + key), len(ready[0])

    def begin(silence: float) -> _Upload:
        """Until a part is taken, all of it can be tried again."""
        upload = _Upload(bucket, key, size, retrier, silence)
        stack.callback(upload.abandon)
        if not upload.wants_more():
            bucket.outcome(upload.call, retrier)
        return upload

    def finish(_: float) -> None:
        try:
            bucket.outcome(upload.call, retrier)
        except Refused as refusal:
            raise explain(refusal, bucket.cloud, what, "write") from None
        except Transient as failure:
            raise Unavailable(
                f"Cannot write {what}, as {failure} however often it is asked: check the network "
                "and the endpoint, or raise `timeout`"
            ) from None

    with ExitStack() as stack:
        upload = bucket.keep_trying(what, begin, retrier, "write")
        while part := ready.popleft() if ready else next(rest, None):
            upload.give(part)
            if not upload.wants_more():
                break
        else:
            upload.give(None)
        bucket.keep_trying(what, finish, retrier, "write")


class _Abandoned(Unavailable):
    """Makes obstore abort. If its parts merely ended, it would commit a file that is too short."""


class _Upload:
    """obstore's call, on a thread of its own, which is handed each part once it asks for one."""

    def __init__(
        self, bucket: Bucket, key: str, size: int, retrier: Retrier, silence: float
    ) -> None:
        self._retrier, self._woken = retrier, threading.Event()
        self._given: queue.SimpleQueue[bytearray | _Abandoned | None] = queue.SimpleQueue()
        store = bucket.cloud.store(silence, size, max(retrier.patience, 0.1))
        self.call = started(
            lambda: store.put(
                key,
                self._taken(),
                use_multipart=True,
                chunk_size=size,
                max_concurrency=_PARTS_IN_FLIGHT,
            )
        )
        self.call.add_done_callback(lambda _: self._woken.set())

    def wants_more(self) -> bool:
        """False once it has failed."""
        self._retrier.wait_for(self._woken)
        self._woken.clear()
        return not self.call.done()

    def give(self, part: bytearray | None) -> None:
        """None is the end."""
        self._given.put(part)

    def abandon(self) -> None:
        """Does nothing to one that is over. An abort that is slow goes on by itself."""
        self._given.put(_Abandoned())
        wait([self.call], _ABORT_SECONDS)

    def _taken(self) -> Iterator[bytearray]:
        while True:
            self._woken.set()
            if (part := self._given.get()) is None:
                return
            if isinstance(part, _Abandoned):
                raise part
            yield part


def _parts(pieces: Iterable[memoryview], size: int) -> Iterator[bytearray]:
    """Copies, all of that size but the last. Only the first may be empty."""
    part = bytearray()
    for piece in pieces:
        while piece:
            if len(part) == size:
                yield part
                part = bytearray()
            room = size - len(part)
            part += piece[:room]
            piece = piece[room:]
    yield part
