"""The threads that answer the coordinator's calls."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

_IDLE_SECONDS = 30.0


class DaemonPool(ThreadPoolExecutor):
    """Grows with the calls in progress, since each watch occupies a thread, and shrinks again.

    The standard pool stops taking work before `atexit` handlers run, and then waits for every
    watch. An embedded coordinator would delay its program's exit, and miss its holders'
    withdrawals.
    """

    def __init__(self) -> None:
        super().__init__(1)
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._work, name="weightwire-call", daemon=True).start()
            self._tasks.put(partial(_run, future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._tasks.put(None)

    def _work(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._idle:
                        self._idle -= 1
                        return
                continue
            if task is None:
                self._tasks.put(None)  # For the next thread.
                return
            task()
            with self._lock:
                self._idle += 1


def _run(future: Future[Any], call: Callable[[], Any]) -> None:
    try:
        future.set_result(call())
    except Exception as error:  # noqa: BLE001  Passed on to gRPC, as any executor would.
        future.set_exception(error)
