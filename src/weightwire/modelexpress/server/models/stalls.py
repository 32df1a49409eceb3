"""The deadline of a stream. gRPC waits without one for a client that has stopped reading."""

import math
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TypeVar

import grpc

from weightwire.protocol.routes import Status

_T = TypeVar("_T")


def unless_stalled(items: Generator[_T], patience: float) -> Iterator[_T]:
    """Closes `items` once one of them has waited that long, which frees all that they hold."""
    working, over = threading.Lock(), threading.Event()
    due = math.inf

    def watch() -> None:
        while not over.wait(min(due - time.monotonic(), patience)):
            with working:
                if time.monotonic() >= due:
                    over.set()
                    items.close()

    threading.Thread(target=watch, name="weightwire-stream", daemon=True).start()
    with working, closing(items):
        try:
            for item in items:
                due = time.monotonic() + patience
                working.release()
                try:
                    yield item
                finally:
                    working.acquire()
                if over.is_set():
                    raise Status(
                        grpc.StatusCode.DEADLINE_EXCEEDED,
                        f"The client read nothing for {patience:g} s: ask again, or raise the "
                        "coordinator's `timeout`",
                    )
        finally:
            over.set()
