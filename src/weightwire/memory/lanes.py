"""Threads that work on the caller's memory, and never outlast the call that started them."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

_MAX_BUSY_CORES = 8
_T = TypeVar("_T")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def on_a_core() -> Iterator[None]:
    """Around work that waits for nothing else. More of it at once than there are cores would
    only share their caches, and multiply its scratch memory by the number of readers."""
    with _cores():
        yield


@cache
def _cores() -> threading.Semaphore:
    return threading.Semaphore(min(usable_cores(), _MAX_BUSY_CORES))


os.register_at_fork(after_in_child=_cores.cache_clear)


def run_lanes(
    items: Iterable[_T],
    work: Callable[[_T], None],
    lanes: int,
    abort: Callable[[], None] | None = None,
) -> None:
    """Work through the items on several threads. After a failure, `abort` hurries the others.

    An executor would not do: a second Ctrl-C breaks its join, and it refuses work from a thread
    that outlives the main one.
    """
    queue = deque(items)
    if (lanes := min(lanes, len(queue))) <= 1:
        for item in queue:
            work(item)
        return
    changed = threading.Condition()
    failures: list[BaseException] = []
    busy = 0

    def lane() -> None:
        nonlocal busy
        while True:
            with changed:
                if not queue:
                    return
                item, busy = queue.popleft(), busy + 1
            try:
                work(item)
            except BaseException as error:  # noqa: BLE001  The caller raises it.
                stop(error)
            with changed:
                busy -= 1
                changed.notify()

    def stop(error: BaseException) -> None:
        with changed:
            queue.clear()
            failures.append(error)
        if abort is not None:
            abort()

    def wait() -> None:
        with changed:
            changed.wait_for(lambda: not queue and not busy)

    try:
        for _ in range(lanes):
            threading.Thread(target=lane, name="weightwire-lane", daemon=True).start()
        wait()
        if failures:
            raise failures[0]
    except BaseException as error:
        try:
            stop(error)
        finally:
            while True:
                with contextlib.suppress(BaseException):  # Whatever a signal's handler raises.
                    wait()
                    break
        raise
    finally:
        failures.clear()  # Their tracebacks would keep the caller's tensors alive.
