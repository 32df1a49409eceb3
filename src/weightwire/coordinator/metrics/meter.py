"""The coordinator's metrics: its calls as they end, and the directory as a scrape finds it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from statistics import fmean
from typing import TYPE_CHECKING

from weightwire.coordinator.access.callers import Caller
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.keys import key_of
from weightwire.coordinator.metrics.census import Figures, by_label, by_model
from weightwire.coordinator.rpc.calls import waits_of
from weightwire.coordinator.stores.base import Store, StoreError
from weightwire.errors import InvalidInput
from weightwire.protocol.coordinator_pb2 import ListRequest
from weightwire.protocol.directory_client import SERVICE
from weightwire.protocol.routes import Status
from weightwire.telemetry.series import Counts, Timings, exposition, family, gauge

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger(__name__)

SHARED_SECONDS = 3.0
PATIENCE_SECONDS = 4.0  # Prometheus gives a scrape 10.

_PREFIX = "weightwire_coordinator_"
_METHODS = [call.name for call in SERVICE.calls.methods]
_WAITS = sorted(waits_of(SERVICE))
_REFUSALS = ("UNAUTHENTICATED", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT")
_BY_MODEL: Mapping[str, tuple[str, Callable[[Figures], float | None]]] = {
    "holders": ("Live holders, once for each version and variant.", lambda f: f.holders),
    "readers": ("Pulls under way.", lambda f: f.readers),
    "versions": ("Complete versions.", lambda f: f.versions),
    "incomplete_versions": ("Versions that lack ranks.", lambda f: f.incomplete),
    "incomplete_age_seconds": (
        "How long the oldest of those has lacked them.",
        lambda f: f.incomplete_seconds,
    ),
    "holder_load_mean_ratio": (
        "The mean load of the holders that report one.",
        lambda f: fmean(f.loads) if f.loads else None,
    ),
    "holder_load_max_ratio": ("The greatest of those loads.", lambda f: max(f.loads, default=None)),
}


class Meter:
    def __init__(self, directory: Directory, store: Store) -> None:
        self._directory, self._store = directory, store
        self._calls = Counts(
            f"{_PREFIX}calls_total", "gRPC calls that have ended.", method=_METHODS, code=["OK"]
        )
        self._refusals = Counts(
            f"{_PREFIX}refusals_total",
            "Calls refused for their token, rights, size or content.",
            code=_REFUSALS,
        )
        self._store_failures = Counts(
            f"{_PREFIX}store_failures_total", "Calls and scrapes that the store failed."
        )
        self._call_seconds = Timings(
            f"{_PREFIX}call_duration_seconds",
            "The time to answer, for methods that never wait for news.",
            (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10),
            "method",
            (method for method in _METHODS if method not in _WAITS),
        )
        self._wait_seconds = Timings(
            f"{_PREFIX}wait_duration_seconds",
            "The time to answer, for methods that may wait for news.",
            (0.001, 0.01, 0.1, 1, 10, 100),
            "method",
            _WAITS,
        )
        self._pending: dict[str, set[_Call]] = {method: set() for method in _WAITS}
        self._lock, self._survey = threading.Lock(), _Survey()

    def counting(self, call: str) -> AbstractContextManager[None]:
        """Around each call. One that is refused raises `Status` or `InvalidInput`."""
        return _Call(self, call)

    def render(self, caller: Caller) -> bytes:
        """Prometheus's text format, with only the models that this caller may read."""
        return exposition("coordinator", self._families(caller))

    def _families(self, caller: Caller) -> Iterator["Metric"]:
        models = self._models()
        yield gauge(f"{_PREFIX}store_up", "Whether the store answers.", int(models is not None))
        labelled = by_label(models or {}, caller)
        for name, (meaning, read) in _BY_MODEL.items():
            known = ((label, read(figures)) for label, figures in labelled.items())
            yield family(
                "gauge",
                _PREFIX + name,
                meaning,
                ("model",),
                {(label,): value for label, value in known if value is not None},
            )
        yield family(
            "gauge",
            f"{_PREFIX}pending_waits",
            "Calls that are waiting for news.",
            ("method",),
            {(method,): len(calls) for method, calls in self._pending.items()},
        )
        for counts in (self._calls, self._refusals, self._store_failures):
            yield counts.family()
        yield self._call_seconds.family()
        yield self._wait_seconds.family()

    def _models(self) -> Mapping[str, Figures] | None:
        """From a thread of its own, one at a time, so that a store that hangs hangs no scrape."""
        with self._lock:
            if time.monotonic() > self._survey.good_until:
                survey = _Survey(good_until=math.inf, due=time.monotonic() + PATIENCE_SECONDS)
                threading.Thread(
                    target=self._look, args=(survey,), name="weightwire-census", daemon=True
                ).start()
                self._survey = survey
            survey = self._survey
        survey.ended.wait(max(survey.due - time.monotonic(), 0))
        return survey.models

    def _look(self, survey: "_Survey") -> None:
        try:
            self._store.get(key_of("clocks", ""))  # The directory may answer from memory.
            survey.models = by_model(self._directory.list(ListRequest()).versions)
        except StoreError as error:
            self._store_failures.add()
            log.debug("The metrics leave out the models: %s", error)
        finally:
            survey.good_until = time.monotonic() + SHARED_SECONDS
            survey.ended.set()

    def _code_of(self, error: BaseException) -> str:
        if isinstance(error, StoreError) or isinstance(error.__context__, StoreError):
            self._store_failures.add()
        if isinstance(error, Status):
            code = str(error.code.name)
        elif isinstance(error, InvalidInput):
            code = "INVALID_ARGUMENT"
        else:
            code = "CANCELLED" if isinstance(error, GeneratorExit) else "UNKNOWN"
        if code in _REFUSALS:
            self._refusals.add(code)
        return code


class _Survey:
    def __init__(self, good_until: float = -math.inf, due: float = 0) -> None:
        self.good_until, self.due = good_until, due
        self.ended = threading.Event()
        self.models: Mapping[str, Figures] | None = None


class _Call:
    """Not a generator, which would cost more than all that this does."""

    __slots__ = ("_began", "_meter", "_method", "_pending")

    def __init__(self, meter: Meter, method: str) -> None:
        self._meter, self._method, self._pending = meter, method, meter._pending.get(method)

    def __enter__(self) -> None:
        if self._pending is not None:
            self._pending.add(self)
        self._began = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        meter, seconds = self._meter, time.perf_counter() - self._began
        if self._pending is None:
            meter._call_seconds.observe(self._method, seconds)
        else:
            self._pending.discard(self)
            meter._wait_seconds.observe(self._method, seconds)
        meter._calls.add(self._method, "OK" if error is None else meter._code_of(error))
