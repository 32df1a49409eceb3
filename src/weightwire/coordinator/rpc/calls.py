"""The calls in progress. A coordinator that stops ends those that wait, and finishes the rest.

Each has a thread. Only so many may wait, so there are always threads for heartbeats and probes.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import grpc

from weightwire.protocol.routes import Service, Status

STOPPING = "it is stopping"
MAX_WAITS = 6000  # With `MAX_UNSPOKEN_CALLS`, well short of `MAX_CALLS`.
MAX_WAITS_PER_CONNECTION = 1000

_BRIEF_SECONDS = 0.1  # A call that could wait, but has its answer, is over by then.
_current: ContextVar[tuple["Calls", grpc.ServicerContext] | None] = ContextVar("call", default=None)


def waits_of(service: Service) -> frozenset[str]:
    calls = service.calls.methods
    return frozenset(c.name for c in calls if "wait_seconds" in c.input_type.fields_by_name)


def streams_of(service: Service) -> frozenset[str]:
    return frozenset(call.name for call in service.calls.methods if call.server_streaming)


def waiting() -> AbstractContextManager[None]:
    """Around the part of this thread's call that waits. Raises `Status` if too many do."""
    if (current := _current.get()) is None:
        return nullcontext()
    calls, context = current
    return calls.waiting(context)


class Calls:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._may_wait: dict[grpc.ServicerContext, bool] = {}
        self._ends_waits = False
        self._waits: Counter[str] = Counter()  # By connection, and under "" for all.

    @contextmanager
    def during(self, context: grpc.ServicerContext, *, may_wait: bool) -> Iterator[None]:
        with self._changed:
            if may_wait and self._ends_waits:
                raise Status(grpc.StatusCode.UNAVAILABLE, STOPPING)
            self._may_wait[context] = may_wait
        _current.set((self, context))
        try:
            yield
        finally:
            _current.set(None)
            with self._changed:
                del self._may_wait[context]
                self._changed.notify()

    @contextmanager
    def waiting(self, context: grpc.ServicerContext) -> Iterator[None]:
        """Refuses as UNAVAILABLE, so that a client backs off or goes to another coordinator."""
        limits = {
            context.peer(): (MAX_WAITS_PER_CONNECTION, "client", "spread them over more clients"),
            "": (MAX_WAITS, "coordinator", "add coordinators"),
        }
        with self._changed:
            for key, (most, who, way_out) in limits.items():
                if self._waits[key] >= most:
                    why = f"The {who} is at its limit of {most:,} calls that wait: {way_out}"
                    raise Status(grpc.StatusCode.UNAVAILABLE, why)
            self._waits.update(limits.keys())
        try:
            yield
        finally:
            with self._changed:
                for key in limits:
                    self._waits[key] -= 1
                    if not self._waits[key]:
                        del self._waits[key]

    def drain(self, seconds: float) -> None:
        """A client takes a cancelled wait to another coordinator."""
        with self._changed:
            self._changed.wait_for(lambda: not self._may_wait, _BRIEF_SECONDS)
            self._ends_waits = True
            waits = [context for context, may_wait in self._may_wait.items() if may_wait]
        for context in waits:
            context.cancel()
        with self._changed:
            self._changed.wait_for(lambda: all(self._may_wait.values()), seconds)
