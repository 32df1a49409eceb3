"""How an operation's time and progress are measured and shown."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, get_args

from weightwire import errors
from weightwire.telemetry import metrics
from weightwire.telemetry.vocabulary import Outcome, Stage, Verb

log = logging.getLogger("weightwire.operations")

STAGES: tuple[Stage, ...] = get_args(Stage)
ProgressListener = Callable[[int, int], None]

progress_listener: ContextVar[ProgressListener | None] = ContextVar("progress", default=None)
"""Called with the bytes done and the bytes wanted, from the threads of a pull that starts here."""

_MAX_STAGE_SPANS = 64
_OUTCOMES: tuple[tuple[type[Exception], Outcome], ...] = (
    (errors.NotFound, "not_found"),
    (errors.Unavailable, "unavailable"),
    (errors.Unauthorized, "unauthorized"),
    (errors.InvalidInput, "invalid"),
    (errors.LayoutMismatch, "invalid"),
    (errors.Conflict, "invalid"),
)


class Stopwatch:
    """Charges each moment to exactly one stage, so that the stages add up to the whole."""

    def __init__(self, first: Stage) -> None:
        self._seconds: dict[str, float] = dict.fromkeys(STAGES, 0.0)
        self._stage = first
        self._since = time.perf_counter()
        self._laps: list[tuple[Stage, float, float]] = []

    def switch(self, stage: Stage) -> None:
        now, laps = time.perf_counter(), self._laps
        self._seconds[self._stage] += now - self._since
        if len(laps) < _MAX_STAGE_SPANS:
            began = laps.pop()[1] if laps and laps[-1][0] == self._stage else self._since
            laps.append((self._stage, began, now))
        self._stage, self._since = stage, now

    @contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        outer = self._stage
        self.switch(stage)
        try:
            yield
        finally:
            self.switch(outer)

    def read(self) -> dict[str, float]:
        self.switch(self._stage)
        return dict(self._seconds)


class Operation(Stopwatch):
    """One verb. However it ends, it is counted and logged, and traced where spans are collected."""

    def __init__(self, verb: Verb, first: Stage, **facts: str | int) -> None:
        super().__init__(first)
        self._verb = verb
        self.facts: dict[str, Any] = {"operation": verb, **facts}
        self._final: dict[str, float] | None = None

    def stop(self) -> dict[str, float]:
        """The stages, which are then the same in the report, the log and the span."""
        if self._final is None:
            self._final = self.read()
        return self._final

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        stages = self.stop()
        self._count(stages, _outcome_of(error))
        facts = {**self.facts, "outcome": "ok" if kind is None else kind.__name__}
        if error is not None:
            facts["error"] = str(error)
        facts["seconds"] = round(sum(stages.values()), 6)
        facts |= {stage: round(seconds, 6) for stage, seconds in stages.items()}
        if log.isEnabledFor(logging.INFO):
            line = " ".join(f"{key}={json.dumps(value)}" for key, value in facts.items())
            log.info("%s", line, extra={"weightwire": facts})
        # Whoever collects spans has imported it, so nobody else pays for the import.
        if (trace := sys.modules.get("opentelemetry.trace")) is not None:
            self._trace(trace, facts)

    def _count(self, stages: dict[str, float], outcome: Outcome) -> None:
        metrics.operations.add(self._verb, outcome)
        for stage, seconds in stages.items():
            metrics.stage_seconds.add(self._verb, stage, amount=seconds)
        if outcome == "ok":
            metrics.operation_seconds.observe(self._verb, sum(stages.values()))

    def _trace(self, trace: Any, facts: dict[str, Any]) -> None:
        epoch = time.time_ns() - time.perf_counter_ns()

        def at(moment: float) -> int:
            return epoch + int(moment * 1e9)

        tracer = trace.get_tracer("weightwire")
        span = tracer.start_span(
            f"weightwire.{facts['operation']}",
            attributes={f"weightwire.{key}": value for key, value in facts.items()},
            start_time=at(self._laps[0][1]),
        )
        if "error" in facts:
            span.set_status(trace.Status(trace.StatusCode.ERROR, facts["error"]))
        if span.is_recording():
            inside = trace.set_span_in_context(span)
            for stage, began, ended in self._laps:
                tracer.start_span(stage, inside, start_time=at(began)).end(at(ended))
        span.end(at(self._since))


def _outcome_of(error: BaseException | None) -> Outcome:
    if error is None:
        return "ok"
    if not isinstance(error, Exception):  # Ctrl-C, or a stream that its caller left.
        return "cancelled"
    return next((outcome for kind, outcome in _OUTCOMES if isinstance(error, kind)), "failed")
