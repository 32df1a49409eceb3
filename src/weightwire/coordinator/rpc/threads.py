"""The threads that answer the coordinator's calls."""

import logging
import os
import threading
import time
from _thread import LockType
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

log = logging.getLogger(__name__)

_IDLE_SECONDS = 30.0
_MOST_COMPUTING, _STUCK_SECONDS = 2, 0.5
_own = threading.local()


def computing() -> AbstractContextManager[None]:
    """Around the part of a call that waits for nothing remote, and comes in bursts."""
    pool: DaemonPool | None = getattr(_own, "pool", None)
    return nullcontext() if pool is None else pool.computing()


def wake_without_preempting() -> None:
    """For this thread and those that it starts, in a process that is only a coordinator.

    A woken thread needs the GIL, which the one that woke it still has. So putting it on that one's
    core at once only costs two more switches.
    """
    with suppress(OSError):  # A sandbox may refuse.
        if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class DaemonPool(ThreadPoolExecutor):
    """Grows with the calls in progress, since each watch occupies a thread, and shrinks again.

    The standard pool stops taking work before `atexit` handlers run, and then waits for every
    watch. An embedded coordinator would delay its program's exit, and miss its holders'
    withdrawals.

    Hundreds of threads spend more on contending for the GIL and for locks than on their calls. So
    one is called at a time, and it calls the next once it runs. None is called while others are
    `computing`, unless those are stuck: they will take the next calls themselves.
    """

    def __init__(self) -> None:
        super().__init__(1)
        self._lock = threading.Lock()
        self._tasks: deque[Callable[[], None]] = deque()
        self._idle: dict[LockType, None] = {}  # Each sleeps on a lock of its own.
        self._computing, self._moved_at = 0, 0.0
        self._is_calling = self._is_closed = self._has_warned = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.append(partial(_run, future, partial(fn, *args, **kwargs)))
        self._call_one()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.popitem()[0].release()

    @contextmanager
    def computing(self) -> Iterator[None]:
        with self._lock:
            self._moved_at = self._moved_at if self._computing else time.monotonic()
            self._computing += 1
        try:
            yield
        finally:
            with self._lock:
                self._computing -= 1
                self._moved_at = time.monotonic()
            self._call_one()

    def _call_one(self) -> None:
        with self._lock:
            if self._is_calling or not self._tasks:
                return
            is_moving = time.monotonic() < self._moved_at + _STUCK_SECONDS
            if self._computing >= _MOST_COMPUTING and is_moving:
                return
            self._is_calling = True
            if self._idle:
                return self._idle.popitem()[0].release()  # The last, so that the others can end.
        try:
            threading.Thread(target=self._work, name="weightwire-call", daemon=True).start()
        except RuntimeError:  # It would end gRPC's one serving thread, and so the coordinator.
            if not self._has_warned:
                log.warning("No more threads can start, so calls queue: raise the limit on tasks.")
            self._is_calling, self._has_warned = False, True

    def _work(self) -> None:
        bell, was_called = threading.Lock(), True
        bell.acquire()
        _own.pool = self
        while True:
            with self._lock:
                self._is_calling &= not was_called
                if (task := self._tasks.popleft() if self._tasks else None) is None:
                    if self._is_closed:
                        return
                    self._idle[bell] = None
            if task is not None:
                self._call_one()
                task()
                task, was_called = None, False
            elif not (was_called := bell.acquire(timeout=_IDLE_SECONDS)):
                with self._lock:
                    if bell in self._idle:
                        del self._idle[bell]
                        return
                was_called = bell.acquire()


def _run(future: Future[Any], call: Callable[[], Any]) -> None:
    try:
        future.set_result(call())
    except Exception as error:  # noqa: BLE001  Passed on to gRPC, as any executor would.
        future.set_exception(error)
