"""The calls in progress. A coordinator that stops ends those that wait, and finishes the rest."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from weightwire.protocol.routes import Service, Status

STOPPING = "it is stopping"

_BRIEF_SECONDS = 0.1  # A call that could wait, but has its answer, is over by then.


def waits_of(service: Service) -> frozenset[str]:
    calls = service.calls.methods
    return frozenset(c.name for c in calls if "wait_seconds" in c.input_type.fields_by_name)


class Calls:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._may_wait: dict[grpc.ServicerContext, bool] = {}
        self._ends_waits = False

    @contextmanager
    def during(self, context: grpc.ServicerContext, *, may_wait: bool) -> Iterator[None]:
        with self._changed:
            if may_wait and self._ends_waits:
                raise Status(grpc.StatusCode.UNAVAILABLE, STOPPING)
            self._may_wait[context] = may_wait
        try:
            yield
        finally:
            with self._changed:
                del self._may_wait[context]
                self._changed.notify()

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
